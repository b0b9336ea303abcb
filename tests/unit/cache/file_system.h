/* Faults for the disk tier, through this program's own fstatvfs(), which every save that has
 * something to write calls first. */
#pragma once

#include <pthread.h>
#include <stdint.h>

extern uint64_t file_system_free_bytes;  /* plenty, at first */
extern pthread_mutex_t file_system_gate; /* the call hangs while a test holds it */
extern _Atomic int file_system_calls;
