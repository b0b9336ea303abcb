/* image [WIDTH HEIGHT FILTER]...: decodes standard input, and writes it as a PPM, or else each
 * resized copy. */
#include "image/image.h"

#include "base/buffer.h"

static void write_ppm(const Image *image) {
    printf("P6 %d %d 255\n", image->width, image->height);
    fwrite(image->pixels, 3 * (size_t)image->width, (size_t)image->height, stdout);
}

int main(int argc, char **argv) {
    AUTO(buffer_free) Buffer file = {0};
    char piece[1 << 16];
    for (size_t bytes; (bytes = fread(piece, 1, sizeof piece, stdin));)
        buffer_add(&file, piece, bytes);
    AUTO(image_free) Image image = {0};
    Error error;
    if (!image_decode(file.data, file.length, &image, &error)) {
        fputs(error.text, stderr);
        return 1;
    }
    if (argc == 1)
        write_ppm(&image);
    for (char **next = argv + 1; next + 3 <= argv + argc; next += 3) {
        int numbers[3];
        for (int i = 0; i < 3; i++)
            numbers[i] = (int)strtol(next[i], NULL, 10);
        AUTO(image_free) Image resized = image_resize(&image, numbers[0], numbers[1], numbers[2]);
        write_ppm(&resized);
    }
    return 0;
}
