#include "file_system.h"

#include <sys/statvfs.h>

uint64_t file_system_free_bytes = 1ULL << 40;
pthread_mutex_t file_system_gate = PTHREAD_MUTEX_INITIALIZER;
_Atomic int file_system_calls;

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
int fstatvfs(int fd, struct statvfs *system) {
    (void)fd;
    file_system_calls++;
    pthread_mutex_lock(&file_system_gate);
    *system = (struct statvfs){.f_frsize = 1, .f_blocks = 1, .f_bavail = file_system_free_bytes};
    pthread_mutex_unlock(&file_system_gate);
    return 0;
}
