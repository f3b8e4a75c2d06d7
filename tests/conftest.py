import os

from stridec.passes import manager

os.environ["STRIDEC_CACHE_MB"] = "0"  # tests look inside fresh compilations, and leave the user's cache alone
manager.always_verify = True
