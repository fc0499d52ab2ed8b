# yaml-language-server: $schema=../hatch_weights/models.schema.json
# Two Piper voices from https://huggingface.co/rhasspy/piper-voices. README.md has the credits.
models:
  cori: # 114 MB, so it is externalized.
    source: hf://rhasspy/piper-voices@787e2bde51f316fdd6727dbe37b765f37c766413/en/en_GB/cori/high/en_GB-cori-high.onnx
    sha256: 470b4dd634c98f8a4850d7626ffc3dfc90774628eeef6605a6dd8f88f30a5903
    license: public domain
    test: # The build runs the packaged voice. As a plain session it takes over 150 MiB.
      max-private-memory: 96MiB
    files:
      - source: hf://rhasspy/piper-voices@787e2bde51f316fdd6727dbe37b765f37c766413/en/en_GB/cori/high/en_GB-cori-high.onnx.json
        sha256: 9e7fb5b5671612c22f3c81cbe46c1ae87b031a4632bcb509e499dad6f1e2adec
        name: voice.json
  ljspeech: # 64 MB, so it ships as it is.
    source: hf://rhasspy/piper-voices@787e2bde51f316fdd6727dbe37b765f37c766413/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx
    sha256: 6f52a751e2349abe7a76735eb09dc1875298c77ea2342ffd2fef79ff81b87f22
    license: public domain
    files:
      - source: hf://rhasspy/piper-voices@787e2bde51f316fdd6727dbe37b765f37c766413/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json
        sha256: 141d612cc0a95ed7efc1ca936b845c2364967f2e9217c5dbfcf69fc4d6c65860
        name: voice.json
