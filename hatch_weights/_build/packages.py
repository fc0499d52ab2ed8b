from .placing import PackagePaths as PackagePaths  # TEMPORARY
