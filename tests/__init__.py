"""The suite never touches the user's tuning cache. Tests of the cache point it at a folder of their own."""

import os

os.environ["WARPWAVE_CACHE"] = "off"
