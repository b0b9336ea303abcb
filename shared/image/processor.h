/* What a model makes of an image: the size that it is scaled to, its tiles and its tokens. These
 * depend on the image's size alone, so a prompt is written without decoding it. */
#pragma once

#include "base/buffer.h"

typedef enum {
    IMAGES_NONE,  /* the model takes no images */
    IMAGES_WHOLE, /* Qwen's: one tile, of about the image's own size */
    IMAGES_TILED, /* Idefics3's: square tiles, and then the whole image as one more */
} ImageScheme;

/* It has no pointers and no padding, so it is sent and hashed as it is. */
typedef struct {
    ImageScheme scheme;
    int patch; /* pixels along a side of a patch */
    int merge; /* patches along a side of a token */
    int max_tokens;
    int least_pixels, most_pixels; /* IMAGES_WHOLE */
    int tile, longest_edge;        /* IMAGES_TILED, in pixels */
    int splits;                    /* IMAGES_TILED: else the whole image is the only tile */
    int filter;                    /* Pillow's number for it */
    float mean[3], deviation[3];   /* of each channel, on a scale to 255 */
} ImageProcessor;

typedef struct {
    int tiles;         /* each of which the tower sees alone */
    int across, down;  /* a tile's tokens */
    int columns, rows; /* of the tiles before the last; 0 if that is the only one */
    int width, height; /* that the image is scaled to first */
} ImageLayout;

static inline int layout_tokens(const ImageLayout *layout) {
    return layout->tiles * layout->across * layout->down;
}

/* For an image of that size as it is shown, after any EXIF rotation. Any positive size has one. */
ImageLayout processor_layout(const ImageProcessor *processor, int width, int height);

/* The most tokens that a tile has. */
int processor_tile_tokens(const ImageProcessor *processor);

/* The token that a chat template writes for an image. Each of the image's tokens is this one too.
 */
const char *processor_placeholder(const ImageProcessor *processor);

/* Appends what takes the place of the template's placeholder: text with control tokens. */
void processor_expand(const ImageProcessor *processor, const ImageLayout *layout, Buffer *text);

/* What an image adds to the `rope_shift` of the text after it: 0 or less. */
int processor_rope_shift(const ImageProcessor *processor, const ImageLayout *layout);
