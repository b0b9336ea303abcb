/* Pillow's resampling: a pass along each axis, with weights in fixed point, and bytes between the
 * two. The sums are integers, so their order is free, and every instruction set gives the same. */
#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "image.h"

enum { WEIGHT_BITS = 22 };

void image_free(Image *image) {
    free(image->pixels);
    *image = (Image){0};
}

/* Weights */

static double sinc(double x) {
    return x == 0 ? 1 : sin(x * M_PI) / (x * M_PI);
}

static double filter_at(Resample filter, double x) {
    const double a = -0.5;
    if (filter == RESAMPLE_LANCZOS)
        return x >= -3 && x < 3 ? sinc(x) * sinc(x / 3) : 0;
    x = fabs(x);
    if (filter == RESAMPLE_BILINEAR)
        return x < 1 ? 1 - x : 0;
    return x < 1   ? ((a + 2) * x - (a + 3)) * x * x + 1
           : x < 2 ? (((x - 5) * x + 8) * x - 4) * a
                   : 0;
}

/* An output pixel is the weighted sum of `count` neighbouring inputs. */
typedef struct {
    int first, count;
    const int32_t *weights;
} Window;

/* One for each output, in one allocation with their weights. */
static Window *windows_new(int inputs, int outputs, Resample filter) {
    double scale = (double)inputs / outputs, stretch = MAX(scale, 1), shrink = 1 / stretch;
    double radius = stretch * (filter == RESAMPLE_LANCZOS ? 3 : filter == RESAMPLE_BICUBIC ? 2 : 1);
    size_t most = 2 * (size_t)ceil(radius) + 1;
    Window *windows = xmalloc(outputs * (sizeof *windows + most * sizeof(int32_t)));
    AUTO_FREE double *exact = xmalloc(most * sizeof *exact);
    for (int i = 0; i < outputs; i++) {
        double centre = (i + 0.5) * scale, sum = 0;
        int first = MAX((int)(centre - radius + 0.5), 0);
        int count = MIN((int)(centre + radius + 0.5), inputs) - first;
        for (int j = 0; j < count; j++)
            sum += exact[j] = filter_at(filter, (first + j - centre + 0.5) * shrink);
        int32_t *weights = (int32_t *)(windows + outputs) + i * most;
        for (int j = 0; j < count; j++)
            weights[j] = (int32_t)lround(exact[j] / sum * (1 << WEIGHT_BITS));
        windows[i] = (Window){first, count, weights};
    }
    return windows;
}

/* The kernel. It is written for the compiler to vectorise. */

enum { LANES = 64 };

#define INLINE static inline __attribute__((always_inline))

INLINE void blend_lanes(const uint8_t *in, size_t stride, Window window, size_t lanes,
                        uint8_t *out) {
    int32_t sums[LANES];
    for (size_t i = 0; i < lanes; i++)
        sums[i] = 1 << (WEIGHT_BITS - 1);
    for (int j = 0; j < window.count; j++, in += stride)
        for (size_t i = 0; i < lanes; i++)
            sums[i] += in[i] * window.weights[j];
    for (size_t i = 0; i < lanes; i++)
        out[i] = (uint8_t)MIN(MAX(sums[i] >> WEIGHT_BITS, 0), 255);
}

/* Makes `count` rows from the rows of `in`. All are `bytes` long. */
INLINE void blend_rows_inline(const uint8_t *in, size_t bytes, const Window *windows, int count,
                              uint8_t *out) {
    for (const Window *window = windows; window < windows + count; window++, out += bytes) {
        const uint8_t *first = in + window->first * bytes;
        size_t at = 0;
        for (; at + LANES <= bytes; at += LANES)
            blend_lanes(first + at, bytes, *window, LANES, out + at);
        blend_lanes(first + at, bytes, *window, bytes - at, out + at);
    }
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void
blend_rows_avx2(const uint8_t *in, size_t bytes, const Window *windows, int count, uint8_t *out) {
    blend_rows_inline(in, bytes, windows, count, out);
}
#endif

static void blend_rows(const uint8_t *in, size_t bytes, const Window *windows, int count,
                       uint8_t *out) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        blend_rows_avx2(in, bytes, windows, count, out);
        return;
    }
#endif
    blend_rows_inline(in, bytes, windows, count, out);
}

/* The passes */

static Image image_new(int width, int height) {
    return (Image){width, height, xmalloc(3 * (size_t)width * (size_t)height)};
}

static Image resize_height(const Image *image, int height, Resample filter) {
    AUTO_FREE Window *windows = windows_new(image->height, height, filter);
    Image out = image_new(image->width, height);
    blend_rows(image->pixels, 3 * (size_t)image->width, windows, height, out.pixels);
    return out;
}

/* A band of rows is transposed, so that its columns are the kernel's rows. A pixel takes four bytes
 * there, and so is one move; only the last of a row has no fourth to spare. */
static Image resize_width(const Image *image, int width, Resample filter) {
    enum { BAND = LANES / 4 };
    typedef uint32_t Column[BAND];
    size_t inputs = (size_t)image->width, outputs = (size_t)width;
    AUTO_FREE Window *windows = windows_new(image->width, width, filter);
    AUTO_FREE Column *before = xcalloc(inputs, sizeof *before);
    AUTO_FREE Column *after = xcalloc(outputs, sizeof *after);
    Image out = image_new(width, image->height);
    for (size_t top = 0; top < (size_t)image->height; top += BAND) {
        size_t rows = MIN(BAND, (size_t)image->height - top);
        const uint8_t *from = image->pixels + 3 * top * inputs;
        for (size_t x = 0; x + 1 < inputs; x++)
            for (size_t y = 0; y < rows; y++)
                memcpy(&before[x][y], from + 3 * (y * inputs + x), 4);
        for (size_t y = 0; y < rows; y++)
            memcpy(&before[inputs - 1][y], from + 3 * (y * inputs + inputs - 1), 3);
        blend_rows((const uint8_t *)before, sizeof *before, windows, width, (uint8_t *)after);
        for (size_t y = 0; y < rows; y++) {
            uint8_t *to = out.pixels + 3 * (top + y) * outputs;
            for (size_t x = 0; x + 1 < outputs; x++)
                memcpy(to + 3 * x, &after[x][y], 4);
            memcpy(to + 3 * (outputs - 1), &after[outputs - 1][y], 3);
        }
    }
    return out;
}

Image image_resize(const Image *image, int width, int height, Resample filter) {
    if (width == image->width && height == image->height)
        return (Image){width, height, xmemdup(image->pixels, 3 * (size_t)width * (size_t)height)};
    if (width == image->width)
        return resize_height(image, height, filter);
    if (height == image->height)
        return resize_width(image, width, filter);
    /* The order changes the rounding. This is the rule of Pillow 13. */
    if (image->height - height > MAX(0, 2 * (image->width - width))) {
        AUTO(image_free) Image shorter = resize_height(image, height, filter);
        return resize_width(&shorter, width, filter);
    }
    AUTO(image_free) Image between = resize_width(image, width, filter);
    return resize_height(&between, height, filter);
}
