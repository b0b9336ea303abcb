/* systemd's readiness protocol, as sd_notify(3) defines it. */
#pragma once

/* Sends "READY=1" or the like to NOTIFY_SOCKET, if that is set. */
void systemd_notify(const char *state);
