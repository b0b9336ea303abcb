#include "image/patches.h"

#include <string.h>

static Image scaled(const ImageProcessor *p, const Image *image, int width, int height) {
    return image_resize(image, width, height, (Resample)p->filter);
}

/* Idefics3 scales up to three times, each from the last result. */
Tiles tiles_new(const ImageProcessor *p, const Image *image) {
    Tiles tiles = {.layout = processor_layout(p, image->width, image->height)};
    const ImageLayout *layout = &tiles.layout;
    Image first = scaled(p, image, layout->width, layout->height);
    if (p->scheme == IMAGES_WHOLE) {
        tiles.last = first;
        return tiles;
    }
    if (layout->tiles > 1)
        tiles.mosaic = scaled(p, &first, layout->columns * p->tile, layout->rows * p->tile);
    tiles.last = scaled(p, layout->tiles > 1 ? &tiles.mosaic : &first, p->tile, p->tile);
    image_free(&first);
    return tiles;
}

void tiles_free(Tiles *tiles) {
    image_free(&tiles->mosaic);
    image_free(&tiles->last);
    *tiles = (Tiles){0};
}

void tiles_read_patch(const ImageProcessor *p, const Tiles *tiles, int tile, int patch, int frames,
                      float *values) {
    const ImageLayout *layout = &tiles->layout;
    PatchPlace place = patch_place(p, layout, patch);
    size_t side = p->patch, left = place.x * side, top = place.y * side;
    const Image *image = tile == layout->tiles - 1 ? &tiles->last : &tiles->mosaic;
    if (image == &tiles->mosaic) {
        left += (size_t)(tile % layout->columns) * p->tile;
        top += (size_t)(tile / layout->columns) * p->tile;
    }
    for (int channel = 0; channel < 3; channel++) {
        float mean = p->mean[channel], scale = 1 / p->deviation[channel];
        for (size_t y = 0; y < side; y++) {
            const uint8_t *row = image->pixels + ((top + y) * image->width + left) * 3 + channel;
            for (size_t x = 0; x < side; x++)
                values[y * side + x] = ((float)row[3 * x] - mean) * scale;
        }
        for (int frame = 1; frame < frames; frame++)
            memcpy(values + frame * side * side, values, side * side * sizeof *values);
        values += frames * side * side;
    }
}
