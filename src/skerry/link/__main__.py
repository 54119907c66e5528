"""The link process. Rank 0 starts it with one end of a socket pair, and it dies with rank 0."""

import signal

# Launchers and terminals signal every process of a job. The link must outlive that, to hand in the last work.
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)

from skerry.link.process import main  # noqa: E402

main()
