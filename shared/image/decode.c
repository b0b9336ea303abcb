/* Files to pixels, through libjpeg-turbo, libpng and libwebp. Like Pillow, it applies no colour
 * profile or gamma, and forgives what a decoder only warns of, unless the file ends early. */
#include <png.h>
#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <webp/demux.h>

#include <jerror.h>
#include <jpeglib.h>

#include "base/memory.h"
#include "image.h"

#define ENDS_EARLY "the file ends early"
#define OTHER_SIZE "its headers disagree on its size"
#define TOO_COSTLY                                                                                 \
    "it would take too much memory to decode; scale it down, or save it as a PNG or a baseline "   \
    "JPEG"

/* Each decoder fills `image` with pixels as they are stored. The size is already in it, and a file
 * that gives another is refused before any memory is taken: the limits were checked on that one. */

static size_t pixel_count(const Image *image) {
    return (size_t)image->width * (size_t)image->height;
}

/* Both may work in place. */

static void from_rgba(const uint8_t *in, size_t count, uint8_t *out) {
    for (; count--; in += 4, out += 3)
        for (unsigned c = 0, alpha = in[3]; c < 3; c++) {
            unsigned sum = (in[c] * alpha + 255 * (255 - alpha) + 128) << 7;
            out[c] = (uint8_t)(((sum >> 8) + sum) >> 15);
        }
}

/* A JPEG holds its inks inverted, as Photoshop writes them. */
static void from_cmyk(const uint8_t *in, size_t count, uint8_t *out) {
    for (; count--; in += 4, out += 3)
        for (unsigned c = 0, light = in[3]; c < 3; c++) {
            unsigned ink = (255u - in[c]) * light + 128;
            out[c] = (uint8_t)(light - (((ink >> 8) + ink) >> 8));
        }
}

/* JPEG */

/* Each scan of a progressive file is a pass over all its pixels, yet may take only a few bytes.
 * Encoders write about ten. */
enum { MAX_SCANS = 100 };

typedef struct {
    struct jpeg_decompress_struct jpeg; /* first, as the callbacks are given only this */
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    Error *error;
} JpegReader;

__attribute__((noreturn)) static void jpeg_give_up(JpegReader *reader, const char *text) {
    error_format(reader->error, "%s", text);
    longjmp(reader->escape, 1);
}

static void on_jpeg_error(j_common_ptr jpeg) {
    char text[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, text);
    jpeg_give_up((JpegReader *)jpeg, text);
}

static void on_jpeg_message(j_common_ptr jpeg, int level) {
    if (level < 0 && jpeg->err->msg_code == JWRN_JPEG_EOF)
        jpeg_give_up((JpegReader *)jpeg, ENDS_EARLY);
}

static void on_jpeg_progress(j_common_ptr jpeg) {
    if (((JpegReader *)jpeg)->jpeg.input_scan_number > MAX_SCANS)
        jpeg_give_up((JpegReader *)jpeg, "it has too many progressive scans");
}

/* With several scans, as in a progressive file, libjpeg holds them all until the last. */
static size_t coefficient_bytes(struct jpeg_decompress_struct *jpeg) {
    size_t blocks = 0;
    for (int c = 0; c < jpeg->num_components; c++)
        blocks += (size_t)jpeg->comp_info[c].width_in_blocks * jpeg->comp_info[c].height_in_blocks;
    return jpeg_has_multiple_scans(jpeg) ? blocks * sizeof(JBLOCK) : 0;
}

static bool read_jpeg(JpegReader *reader, const void *file, size_t bytes, Image *image) {
    struct jpeg_decompress_struct *jpeg = &reader->jpeg;
    if (setjmp(reader->escape))
        return false;
    jpeg_create_decompress(jpeg);
    jpeg->progress = &reader->progress;
    jpeg_mem_src(jpeg, file, bytes);
    jpeg_read_header(jpeg, TRUE);
    if ((int)jpeg->image_width != image->width || (int)jpeg->image_height != image->height)
        jpeg_give_up(reader, OTHER_SIZE);
    if (coefficient_bytes(jpeg) + 3 * pixel_count(image) > MAX_IMAGE_MEMORY)
        jpeg_give_up(reader, TOO_COSTLY);
    bool is_cmyk = jpeg->num_components == 4;
    jpeg->out_color_space = is_cmyk ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(jpeg);
    size_t width = (size_t)image->width;
    image->pixels = xmalloc(3 * pixel_count(image) + width); /* the last row may be CMYK */
    while (jpeg->output_scanline < jpeg->output_height) {
        uint8_t *row = image->pixels + 3 * width * jpeg->output_scanline;
        jpeg_read_scanlines(jpeg, &row, 1);
        if (is_cmyk)
            from_cmyk(row, width, row);
    }
    return true;
}

static bool decode_jpeg(const void *file, size_t bytes, Image *image, Error *error) {
    JpegReader reader = {.progress.progress_monitor = on_jpeg_progress, .error = error};
    reader.jpeg.err = jpeg_std_error(&reader.errors);
    reader.errors.error_exit = on_jpeg_error;
    reader.errors.emit_message = on_jpeg_message;
    bool ok = read_jpeg(&reader, file, bytes, image);
    jpeg_destroy_decompress(&reader.jpeg);
    return ok;
}

/* PNG */

typedef struct {
    const uint8_t *next, *end;
} PngSource;

static void on_png_read(png_struct *png, uint8_t *out, size_t bytes) {
    PngSource *source = png_get_io_ptr(png);
    if (bytes > (size_t)(source->end - source->next))
        png_error(png, ENDS_EARLY);
    memcpy(out, source->next, bytes);
    source->next += bytes;
}

static void on_png_error(png_struct *png, const char *text) {
    error_format(png_get_error_ptr(png), "%s", text);
    png_longjmp(png, 1);
}

static void on_png_warning(png_struct *png, const char *text) {
    (void)png, (void)text;
}

static bool read_png(png_struct *png, png_info *info, Image *image) {
    if (setjmp(png_jmpbuf(png)))
        return false;
    /* Of the optional chunks, only that of transparency is read. Others may inflate without end. */
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_read_info(png, info);
    if ((int)png_get_image_width(png, info) != image->width ||
        (int)png_get_image_height(png, info) != image->height)
        png_error(png, OTHER_SIZE);
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    size_t stride = png_get_rowbytes(png, info);
    image->pixels = xmalloc(stride * (size_t)image->height);
    for (int i = 0; i < passes * image->height; i++)
        png_read_row(png, image->pixels + stride * (size_t)(i % image->height), NULL);
    if (png_get_channels(png, info) == 4) {
        from_rgba(image->pixels, pixel_count(image), image->pixels);
        image->pixels = xrealloc(image->pixels, 3 * pixel_count(image));
    }
    return true;
}

static bool decode_png(const uint8_t *file, size_t bytes, Image *image, Error *error) {
    png_struct *png =
        png_create_read_struct(PNG_LIBPNG_VER_STRING, error, on_png_error, on_png_warning);
    png_info *info = png_create_info_struct(png);
    REQUIRE(png && info);
    PngSource source = {file, file + bytes};
    png_set_read_fn(png, &source, on_png_read);
    bool ok = read_png(png, info, image);
    png_destroy_read_struct(&png, &info, NULL);
    return ok;
}

/* WebP. The decoder of animations takes a still image too. */

static bool decode_webp(const uint8_t *file, size_t bytes, Image *image, Error *error) {
    int width, height;
    if (WebPGetInfo(file, bytes, &width, &height) &&
        (width != image->width || height != image->height))
        return error_set(error, OTHER_SIZE);
    if (3 * sizeof(uint32_t) * pixel_count(image) > MAX_IMAGE_MEMORY) /* two canvases and a frame */
        return error_set(error, TOO_COSTLY);
    WebPAnimDecoder *decoder = WebPAnimDecoderNew(&(WebPData){file, bytes}, NULL);
    WebPAnimInfo info;
    uint8_t *rgba;
    bool ok = decoder && WebPAnimDecoderGetInfo(decoder, &info) &&
              (int)info.canvas_width == image->width && (int)info.canvas_height == image->height &&
              WebPAnimDecoderGetNext(decoder, &rgba, &(int){0});
    if (ok) {
        image->pixels = xmalloc(3 * pixel_count(image));
        from_rgba(rgba, pixel_count(image), image->pixels);
    }
    WebPAnimDecoderDelete(decoder);
    return ok || error_set(error, "its data is damaged or cut short");
}

/* Rotation */

static Image turn_upright(const Image *stored, const ImageHeader *header) {
    enum { BLOCK = 32 }; /* pixels along a side, so that reading down a column stays in the cache */
    int orientation = header->orientation;
    bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
    bool from_bottom = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
    ptrdiff_t row = 3 * (ptrdiff_t)stored->width;
    ptrdiff_t along_row = from_right ? -3 : 3, along_column = from_bottom ? -row : row;
    ptrdiff_t x_step = orientation >= 5 ? along_column : along_row;
    ptrdiff_t y_step = orientation >= 5 ? along_row : along_column;
    const uint8_t *corner =
        stored->pixels + from_right * (row - 3) + from_bottom * row * (stored->height - 1);

    int width = header->width, height = header->height;
    uint8_t *pixels = xmalloc(3 * pixel_count(stored));
    for (int top = 0; top < height; top += BLOCK)
        for (int left = 0; left < width; left += BLOCK)
            for (int y = top; y < MIN(top + BLOCK, height); y++)
                for (int x = left; x < MIN(left + BLOCK, width); x++)
                    memcpy(pixels + 3 * ((size_t)y * width + x), corner + (y * y_step + x * x_step),
                           3);
    return (Image){width, height, pixels};
}

bool image_decode(const void *file, size_t bytes, Image *image, Error *error) {
    *image = (Image){0};
    ImageHeader header;
    if (!image_read_header(file, bytes, &header, error))
        return false;
    bool is_turned = header.orientation >= 5;
    Image stored = {.width = is_turned ? header.height : header.width,
                    .height = is_turned ? header.width : header.height};
    bool ok = header.format == IMAGE_JPEG  ? decode_jpeg(file, bytes, &stored, error)
              : header.format == IMAGE_PNG ? decode_png(file, bytes, &stored, error)
                                           : decode_webp(file, bytes, &stored, error);
    if (ok && header.orientation == 1) {
        *image = stored;
        return true;
    }
    if (ok)
        *image = turn_upright(&stored, &header);
    image_free(&stored);
    return ok;
}
