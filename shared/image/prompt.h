/* The images of a prompt, as they travel between the services. A message that has any ends with
 *
 *     PromptImage[Envelope.image_count], then the files of those that have `file_bytes`
 *
 * which is Envelope.image_bytes long, and begins at a multiple of 4. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { MAX_IMAGES = 256 }; /* in a request */

typedef struct {
    uint8_t bytes[32];
} ImageHash;

typedef struct {
    /* SHA-256: of the file and any salt, on the way to the tokenizer; from there on, of that and
     * the settings of the processor. Equal hashes then mean equal embeddings. */
    ImageHash hash;
    int32_t number;        /* its place among the request's images */
    int32_t width, height; /* as in ImageHeader */

    /* From the tokenizer, which also puts them in the prompt's order. */
    int32_t start, end; /* its first placeholder token, and just after its last */

    int32_t file_bytes; /* 0 unless a prefill worker has some of its ids to compute */
} PromptImage;

typedef struct {
    const PromptImage *items;
    int count;
    const uint8_t *files; /* one after another */
} PromptImages;

static inline PromptImages prompt_images_at(const void *packed, int count) {
    return count ? (PromptImages){packed, count,
                                  (const uint8_t *)packed + (size_t)count * sizeof(PromptImage)}
                 : (PromptImages){0};
}

static inline const uint8_t *prompt_image_file(PromptImages images, int at) {
    const uint8_t *file = images.files;
    for (int i = 0; i < at; i++)
        file += images.items[i].file_bytes;
    return file;
}
