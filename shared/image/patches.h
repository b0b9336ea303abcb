/* An image as a vision tower reads it: scaled, cut into tiles and patches, and normalised. */
#pragma once

#include "image/image.h"
#include "image/processor.h"

typedef struct {
    ImageLayout layout;
    Image mosaic; /* all the tiles but the last, side by side */
    Image last;
} Tiles;

Tiles tiles_new(const ImageProcessor *processor, const Image *image);
void tiles_free(Tiles *tiles); /* a zeroed one is fine */

typedef struct {
    int x, y; /* in patches, from the tile's top left */
} PatchPlace;

/* A tile's tokens go row by row, and so do the patches of each token. */
static inline PatchPlace patch_place(const ImageProcessor *processor, const ImageLayout *layout,
                                     int patch) {
    int merge = processor->merge, token = patch / (merge * merge), part = patch % (merge * merge);
    return (PatchPlace){token % layout->across * merge + part % merge,
                        token / layout->across * merge + part / merge};
}

/* Writes one as [3][frames][side][side]. A still image is the same in each frame. */
void tiles_read_patch(const ImageProcessor *processor, const Tiles *tiles, int tile, int patch,
                      int frames, float *values);
