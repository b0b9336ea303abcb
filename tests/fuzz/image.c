/* The input is an image file. What decodes must have the size that its header promised. */
#include "image/image.h"

enum { MOST_PIXELS_DECODED = 1 << 16 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ImageHeader header;
    Error error = {0};
    if (!image_read_header(data, size, &header, &error)) {
        REQUIRE(*error.text);
        return 0;
    }
    int64_t pixels = (int64_t)header.width * header.height;
    REQUIRE(header.width > 0 && header.height > 0 && pixels <= MAX_IMAGE_PIXELS);
    Image image;
    if (pixels > MOST_PIXELS_DECODED || !image_decode(data, size, &image, &error))
        return 0;
    REQUIRE(image.width == header.width && image.height == header.height);
    Image resized = image_resize(&image, 1 + size % 37, 1 + size % 23, 1 + size % 3);
    image_free(&resized);
    image_free(&image);
    return 0;
}
