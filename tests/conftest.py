import signal

import matplotlib

matplotlib.use("agg")
# A job that a shell starts in the background inherits SIGINT as ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
