#include "systemd.h"

#include <errno.h>
#include <stddef.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "base/arguments.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"

void systemd_notify(const char *state) {
    const char *path = variable_read("NOTIFY_SOCKET");
    if (!path)
        return;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = MIN(strlen(path), sizeof address.sun_path);
    memcpy(address.sun_path, path, length);
    if (path[0] == '@') /* an abstract name */
        address.sun_path[0] = '\0';
    AUTO(file_close) int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || sendto(fd, state, strlen(state), MSG_NOSIGNAL, (struct sockaddr *)&address,
                         offsetof(struct sockaddr_un, sun_path) + length) < 0)
        log_warning("can't tell systemd %s at %s: %s", state, path, strerror(errno));
}
