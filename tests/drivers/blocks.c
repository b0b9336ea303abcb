/* blocks TYPE COLUMNS: decodes rows of a GGUF type from standard input, and writes their floats. */
#include <stdio.h>

#include "backend/matrix.h"
#include "base/memory.h"

enum { EXIT_NOT_FINITE = 1, EXIT_USAGE = 2 };

int main(int argc, char **argv) {
    Format format;
    if (argc != 3 || !format_from_gguf((uint32_t)strtoul(argv[1], NULL, 10), &format))
        return EXIT_USAGE;
    int columns = (int)strtol(argv[2], NULL, 10);
    size_t bytes = format_code_bytes(format, columns) + format_scale_bytes(format, columns);
    char *unaligned = xmalloc(bytes + 1);
    float *values = xcalloc(columns, sizeof *values);
    Band band = band_new(format, 1, columns);
    bool finite = true;
    while (finite && fread(unaligned + 1, bytes, 1, stdin) == 1) {
        finite = band_put_gguf_row(&band, 0, unaligned + 1);
        band_decode_row(&band, 0, values);
        fwrite(values, sizeof *values, columns, stdout);
    }
    band_free(&band);
    free(values);
    free(unaligned);
    return finite ? 0 : EXIT_NOT_FINITE;
}
