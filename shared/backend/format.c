#include "backend/format.h"

#include "base/memory.h"

#define DESCRIBE(NAME, name, ...) [FORMAT_##NAME] = {#name, __VA_ARGS__},

static const FormatInfo formats[] = {[FORMAT_F32] = {.name = "f32", 0, 1, 4},
                                     [FORMAT_F16] = {.name = "f16", 1, 1, 2},
                                     [FORMAT_BF16] = {.name = "bf16", 30, 1, 2},
                                     [FORMAT_Q8] = {.name = "q8", 8, 32, 34},
                                     [FORMAT_NVFP4] = {.name = "nvfp4", 40, 64, 36},
                                     [FORMAT_FP8] = {.name = "fp8", 43, 1, 1},
                                     BLOCK_FORMATS(DESCRIBE)};
_Static_assert(COUNT_OF(formats) == FORMAT_COUNT, "FORMAT_COUNT follows the last format");

const FormatInfo *format_info(Format format) {
    return &formats[format];
}

const char *format_name(Format format) {
    return formats[format].name;
}

bool format_from_gguf(uint32_t type, Format *format) {
    for (int i = 0; i < FORMAT_COUNT; i++) {
        if ((uint32_t)formats[i].gguf_type == type) {
            *format = (Format)i;
            return true;
        }
    }
    return false;
}

size_t format_code_bytes(Format format, int columns) {
    const FormatInfo *info = &formats[format];
    return (size_t)columns * info->block_bytes / info->block_weights -
           format_scale_bytes(format, columns);
}

size_t format_scale_bytes(Format format, int columns) {
    if (format == FORMAT_Q8)
        return (size_t)columns / Q8_BLOCK * sizeof(uint16_t);
    return format == FORMAT_NVFP4 ? (size_t)columns / NVFP4_BLOCK : 0;
}

bool format_has_row_scales(Format format) {
    return format == FORMAT_NVFP4 || format == FORMAT_FP8;
}
