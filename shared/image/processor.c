/* Sizes are rounded step by step as in transformers: a pixel's difference moves every patch. */
#include "image/processor.h"

#include <math.h>

static ImageLayout lay_out_whole(const ImageProcessor *p, int width, int height) {
    double side = p->patch * p->merge, pixels = (double)width * height;
    double most = fmin(p->most_pixels, p->max_tokens * side * side);
    double across = nearbyint(width / side), down = nearbyint(height / side);
    bool is_large = across * down * side * side > most;
    if (!is_large && across * down * side * side < p->least_pixels) {
        double scale = sqrt(p->least_pixels / pixels);
        across = ceil(width * scale / side);
        down = ceil(height * scale / side);
    }
    if (is_large || across * down > p->max_tokens) {
        double divisor = sqrt(pixels / most);
        /* A strip is one token thick, whatever that does to its proportions. */
        across = fmin(fmax(1, floor(width / divisor / side)), p->max_tokens);
        down = fmin(fmax(1, floor(height / divisor / side)), p->max_tokens);
    }
    return (ImageLayout){1, (int)across, (int)down, .width = (int)(across * side),
                         .height = (int)(down * side)};
}

/* The shorter side of an image of those proportions, whose longer side is `longer`. */
static int shorter_side(int width, int height, int longer) {
    double aspect = (double)width / height;
    return (int)(width >= height ? longer / aspect : longer * aspect);
}

static ImageLayout lay_out_tiles(const ImageProcessor *p, int width, int height, int longer) {
    int side = p->tile / p->patch / p->merge;
    int shorter = MAX(ROUND_UP(shorter_side(width, height, longer), 2), 1);
    ImageLayout layout = {1, side, side, .width = width >= height ? longer : shorter,
                          .height = width >= height ? shorter : longer};
    int along = CEIL_DIV(MAX(longer, shorter), p->tile);
    if (p->splits && along > 1) {
        int beside = shorter_side(layout.width, layout.height, along * p->tile);
        beside = MAX(CEIL_DIV(beside, p->tile), 1);
        layout.columns = layout.width >= layout.height ? along : beside;
        layout.rows = layout.width >= layout.height ? beside : along;
        layout.tiles += along * beside;
    }
    return layout;
}

ImageLayout processor_layout(const ImageProcessor *p, int width, int height) {
    REQUIRE(p->scheme != IMAGES_NONE && width > 0 && height > 0);
    if (p->scheme == IMAGES_WHOLE)
        return lay_out_whole(p, width, height);
    ImageLayout layout = lay_out_tiles(p, width, height, p->longest_edge);
    while (layout.tiles > 1 && layout_tokens(&layout) > p->max_tokens)
        layout = lay_out_tiles(p, width, height, (MAX(layout.columns, layout.rows) - 1) * p->tile);
    return layout;
}

int processor_tile_tokens(const ImageProcessor *p) {
    int side = p->tile / p->patch / p->merge;
    return p->scheme == IMAGES_TILED ? side * side : p->max_tokens;
}

const char *processor_placeholder(const ImageProcessor *p) {
    return p->scheme == IMAGES_TILED ? "<image>" : "<|image_pad|>";
}

static void add_tile(const ImageProcessor *p, const ImageLayout *layout, Buffer *text) {
    for (int i = 0; i < layout->across * layout->down; i++)
        buffer_add_text(text, processor_placeholder(p));
}

void processor_expand(const ImageProcessor *p, const ImageLayout *layout, Buffer *text) {
    static const char border[] = "<fake_token_around_image>";
    if (p->scheme == IMAGES_WHOLE) {
        add_tile(p, layout, text);
        return;
    }
    for (int row = 1; row <= layout->rows; row++) {
        for (int column = 1; column <= layout->columns; column++) {
            buffer_printf(text, "%s<row_%d_col_%d>", border, row, column);
            add_tile(p, layout, text);
        }
        buffer_add_text(text, row < layout->rows ? "\n" : "\n\n");
    }
    buffer_printf(text, "%s<global-img>", border);
    add_tile(p, layout, text);
    buffer_add_text(text, border);
}

/* In multimodal RoPE an image takes as many positions as its longer side has tokens. */
int processor_rope_shift(const ImageProcessor *p, const ImageLayout *layout) {
    return p->scheme == IMAGES_WHOLE ? MAX(layout->across, layout->down) - layout_tokens(layout)
                                     : 0;
}
