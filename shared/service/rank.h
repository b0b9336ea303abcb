/* A request's rank orders it in every queue, lowest first: by its priority, then by its arrival. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

static inline uint64_t rank_of(int32_t priority, uint32_t arrival) {
    return (uint64_t)((int64_t)priority - INT32_MIN) << 32 | arrival;
}

static inline int32_t rank_priority(uint64_t rank) {
    return (int32_t)((int64_t)(rank >> 32) + INT32_MIN);
}

static inline uint64_t rank_with_priority(uint64_t rank, int32_t priority) {
    return rank_of(priority, (uint32_t)rank);
}

/* Only such a request takes what another already has. */
static inline bool rank_is_more_urgent(uint64_t rank, uint64_t other) {
    return rank_priority(rank) < rank_priority(other);
}
