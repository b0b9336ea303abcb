/* Pictures as pixels. Each function gives the very bytes that Pillow does, since a model's logits
 * match transformers' only then. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* Of one file. A phone's photo has 12 to 50 megapixels, in up to 20 MB. */
enum { MAX_IMAGE_BYTES = 32 << 20, MAX_IMAGE_PIXELS = 1 << 26, MAX_IMAGE_SIDE = 1 << 15 };

/* The most that decoding, turning or resizing holds at once: the largest image twice. */
enum { MAX_IMAGE_MEMORY = 2 * 3 * MAX_IMAGE_PIXELS };

typedef enum { IMAGE_JPEG, IMAGE_PNG, IMAGE_WEBP } ImageFormat;

typedef struct {
    ImageFormat format;
    int width, height; /* as it is shown, that is, after the rotation */
    int orientation;   /* EXIF's, from 1 to 8 */
} ImageHeader;

/* Reads no pixels, allocates nothing and needs no codec. Refuses a file that is past the limits. */
bool image_read_header(const void *file, size_t bytes, ImageHeader *header, Error *error);

typedef struct {
    int width, height;
    uint8_t *pixels; /* [height][width][RGB] */
} Image;

/* Upright, and on white where the file is transparent. Of an animation, the first frame. */
bool image_decode(const void *file, size_t bytes, Image *image, Error *error);

/* Pillow's numbers, as in a processor's `resample`. */
typedef enum { RESAMPLE_LANCZOS = 1, RESAMPLE_BILINEAR = 2, RESAMPLE_BICUBIC = 3 } Resample;

/* A new image, as from Image.resize(). */
Image image_resize(const Image *image, int width, int height, Resample filter);

void image_free(Image *image); /* a zeroed one is fine */
