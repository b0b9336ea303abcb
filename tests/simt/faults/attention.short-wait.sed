# The wait leaves the wanted copies in flight too.
s/wait_for_copies<STAGES - 2>/wait_for_copies<STAGES - 1>/
