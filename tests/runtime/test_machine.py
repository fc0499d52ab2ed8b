import os
import time

import pytest

from hatch_weights.runtime._shared.lock import locked
from hatch_weights.runtime._shared.memory import available_memory
from tests.support import needs
from tests.support.models import save

pytestmark = [pytest.mark.fast, needs.proc]
V2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/app/memory.max": "max\n",
    "sys/fs/cgroup/pod/app/memory.current": "1\n",
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "900\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 700\nactive_file 50\ninactive_file 150\n",
}
V2_HIGH = {**V2, "sys/fs/cgroup/pod/memory.high": "950\n"}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu,cpuacct:/x\n4:memory:/docker/unseen\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "500\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "450\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 25\n",
}


@pytest.mark.parametrize(
    ("files", "room"), [({}, 8192), (V2, 300), (V2_HIGH, 250), (V1_IN_A_CONTAINER, 75)]
)
def test_the_tightest_memory_limit_counts(files, room, tmp_path):
    for name, text in {"proc/meminfo": "MemTotal: 9 kB\nMemAvailable: 8 kB\n", **files}.items():
        save(text.encode(), tmp_path / name)
    assert available_memory(tmp_path) == room


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_keep_its_parents_lock(tmp_path):
    path = tmp_path / "a.lock"
    ready, signal = os.pipe()
    with locked(path):
        os.link(path, tmp_path / "same.lock")
        if not (child := os.fork()):
            os.write(signal, b".")
            time.sleep(60)
            os._exit(0)
        os.read(ready, 1)
        with pytest.raises(BlockingIOError), locked(path, wait=False):
            pass
    try:
        with locked(tmp_path / "same.lock", wait=False):
            assert not path.exists()
    finally:
        os.kill(child, 9)
        os.waitpid(child, 0)
