/* Images in the prefix cache's keys. All images have the same placeholder token, so in a key each
 * has a negative id of its own instead. Ids are counted out, not cut from hashes: two images never
 * have one, even where a page or a match ends after an image's first token. */
#pragma once

#include <stdbool.h>

#include "prompt.h"

/* It remembers so many. One that was forgotten gets a new id, which only costs a miss. */
enum { KNOWN_IMAGES = 8192 };

typedef struct ImageIds ImageIds; /* for any thread */

ImageIds *image_ids_new(void);
void image_ids_free(ImageIds *known);

/* Gives the span of each image its id, as far as it lies within the `count` ids. */
void image_ids_apply(ImageIds *known, PromptImages images, int32_t *ids, int count);

/* Ids last only as long as the process, so a key on disk has the hash. False if it is forgotten. */
bool image_ids_find(ImageIds *known, int32_t id, ImageHash *hash);
