#include "ids.h"

#include <pthread.h>
#include <string.h>

#include "base/memory.h"

/* Searches run through the list, which takes microseconds. */
struct ImageIds {
    pthread_mutex_t lock;
    int count;
    int32_t last_id;
    uint64_t clock;
    int32_t ids[KNOWN_IMAGES];
    uint64_t used_at[KNOWN_IMAGES];
    ImageHash hashes[KNOWN_IMAGES];
};

ImageIds *image_ids_new(void) {
    ImageIds *known = xcalloc(1, sizeof *known);
    pthread_mutex_init(&known->lock, NULL);
    return known;
}

void image_ids_free(ImageIds *known) {
    pthread_mutex_destroy(&known->lock);
    free(known);
}

static int free_place(ImageIds *known) {
    if (known->count < KNOWN_IMAGES)
        return known->count++;
    int oldest = 0;
    for (int i = 1; i < KNOWN_IMAGES; i++)
        oldest = known->used_at[i] < known->used_at[oldest] ? i : oldest;
    return oldest;
}

static int32_t id_of(ImageIds *known, const ImageHash *hash) {
    pthread_mutex_lock(&known->lock);
    int at = 0;
    while (at < known->count && memcmp(&known->hashes[at], hash, sizeof *hash) != 0)
        at++;
    if (at == known->count) {
        REQUIRE(known->last_id > INT32_MIN); /* after two years of video, the cache starts afresh */
        at = free_place(known);
        known->ids[at] = --known->last_id;
        known->hashes[at] = *hash;
    }
    known->used_at[at] = ++known->clock;
    int32_t id = known->ids[at];
    pthread_mutex_unlock(&known->lock);
    return id;
}

void image_ids_apply(ImageIds *known, PromptImages images, int32_t *ids, int count) {
    for (int i = 0; i < images.count && images.items[i].start < count; i++) {
        int32_t id = id_of(known, &images.items[i].hash);
        for (int at = images.items[i].start; at < MIN(images.items[i].end, count); at++)
            ids[at] = id;
    }
}

bool image_ids_find(ImageIds *known, int32_t id, ImageHash *hash) {
    pthread_mutex_lock(&known->lock);
    int at = 0;
    while (at < known->count && known->ids[at] != id)
        at++;
    bool is_known = at < known->count;
    if (is_known)
        *hash = known->hashes[at];
    pthread_mutex_unlock(&known->lock);
    return is_known;
}
