/* The size and rotation of a JPEG, PNG or WebP file. The gateway runs this on what a client sends.
 */
#include <string.h>

#include "base/memory.h"
#include "image.h"

/* Reads past the end give zeros. */
typedef struct {
    const uint8_t *data;
    size_t length;
} Bytes;

static Bytes slice(Bytes bytes, size_t at, size_t length) {
    at = MIN(at, bytes.length);
    return (Bytes){bytes.data + at, MIN(length, bytes.length - at)};
}

static Bytes after(Bytes bytes, size_t at) {
    return slice(bytes, at, SIZE_MAX);
}

/* For a string literal, which may hold NULs. */
#define HAS(bytes, at, literal)                                                                    \
    (after(bytes, at).length >= sizeof(literal) - 1 &&                                             \
     memcmp((bytes).data + (at), literal, sizeof(literal) - 1) == 0)

typedef enum { LITTLE, BIG } ByteOrder;

static uint32_t number_at(Bytes bytes, size_t at, size_t size, ByteOrder order) {
    Bytes field = slice(bytes, at, size);
    uint32_t number = 0;
    for (size_t i = 0; field.length == size && i < size; i++)
        number = number << 8 | field.data[order == BIG ? i : size - 1 - i];
    return number;
}

/* What a walk through a file's segments finds. */
typedef struct {
    uint32_t width, height; /* as stored */
    Bytes exif, xmp;
} Findings;

static void keep_first(Bytes *kept, Bytes found) {
    if (!kept->length)
        *kept = found;
}

static void walk_jpeg(Bytes file, Findings *found) {
    enum { SOF0 = 0xC0, DHT = 0xC4, DAC = 0xCC, RST0 = 0xD0, EOI = 0xD9, SOS = 0xDA, APP1 = 0xE1 };
    for (size_t at = 2; at + 4 <= file.length;) {
        uint8_t marker = file.data[at + 1];
        /* Decoders pass over padding, stray bytes and the markers that have no segment. */
        if (file.data[at] != 0xFF || marker == 0xFF || marker <= 1 ||
            (marker >= RST0 && marker < EOI)) {
            at++;
            continue;
        }
        if (marker == SOS || marker == EOI)
            return;
        size_t length = MAX(number_at(file, at + 2, 2, BIG), 2);
        Bytes segment = slice(file, at + 4, length - 2);
        if ((marker & 0xF0) == SOF0 && marker != DHT && marker != DAC && !found->width) {
            found->height = number_at(segment, 1, 2, BIG);
            found->width = number_at(segment, 3, 2, BIG);
        } else if (marker == APP1 && HAS(segment, 0, "Exif\0\0")) {
            keep_first(&found->exif, segment);
        } else if (marker == APP1 && HAS(segment, 0, "http://ns.adobe.com/xap/1.0/\0")) {
            keep_first(&found->xmp, segment);
        }
        at += 2 + length;
    }
}

/* A chunk is a length, a name, the data and a checksum. EXIF may follow the pixels. */
static void walk_png(Bytes file, Findings *found) {
    if (!HAS(file, 12, "IHDR"))
        return;
    found->width = number_at(file, 16, 4, BIG);
    found->height = number_at(file, 20, 4, BIG);
    for (Bytes rest = after(file, 8); rest.length && !HAS(rest, 4, "IEND");) {
        Bytes data = slice(rest, 8, number_at(rest, 0, 4, BIG));
        if (HAS(rest, 4, "eXIf"))
            keep_first(&found->exif, data);
        else if (HAS(rest, 4, "iTXtXML:com.adobe.xmp\0"))
            keep_first(&found->xmp, data);
        rest = after(rest, 12 + data.length);
    }
}

/* A chunk is a name, a length and the data, padded to an even length. The first has the size. */
static void walk_webp(Bytes file, Findings *found) {
    enum { HAS_XMP = 4, HAS_EXIF = 8, SIDE_MASK = (1 << 14) - 1 };
    Bytes rest = after(file, 12), first = after(rest, 8);
    if (HAS(rest, 0, "VP8 ") && HAS(first, 3, "\x9D\x01\x2A")) {
        found->width = number_at(first, 6, 2, LITTLE) & SIDE_MASK;
        found->height = number_at(first, 8, 2, LITTLE) & SIDE_MASK;
    } else if (HAS(rest, 0, "VP8L") && HAS(first, 0, "\x2F") && first.length >= 5) {
        found->width = 1 + (number_at(first, 1, 4, LITTLE) & SIDE_MASK);
        found->height = 1 + (number_at(first, 1, 4, LITTLE) >> 14 & SIDE_MASK);
    } else if (HAS(rest, 0, "VP8X") && first.length >= 10) {
        found->width = 1 + number_at(first, 4, 3, LITTLE);
        found->height = 1 + number_at(first, 7, 3, LITTLE);
        while (rest.length) {
            Bytes data = slice(rest, 8, number_at(rest, 4, 4, LITTLE));
            if (HAS(rest, 0, "EXIF") && first.data[0] & HAS_EXIF)
                keep_first(&found->exif, data);
            else if (HAS(rest, 0, "XMP ") && first.data[0] & HAS_XMP)
                keep_first(&found->xmp, data);
            rest = after(rest, 8 + ROUND_UP(data.length, 2));
        }
    }
}

/* Both give -1 if there is none. */

/* EXIF is a TIFF file, whose first directory has entries of a tag, a type, a count and a value. */
static int64_t exif_orientation(Bytes tiff) {
    enum { ORIENTATION = 0x112, LONG = 4, ENTRY_BYTES = 12 };
    if (HAS(tiff, 0, "Exif\0\0"))
        tiff = after(tiff, 6);
    if (!HAS(tiff, 0, "II*\0") && !HAS(tiff, 0, "MM\0*"))
        return -1;
    ByteOrder order = tiff.data[0] == 'M' ? BIG : LITTLE;
    Bytes directory = after(tiff, number_at(tiff, 4, 4, order));
    for (size_t i = 0, count = number_at(directory, 0, 2, order); i < count; i++) {
        Bytes entry = after(directory, 2 + i * ENTRY_BYTES);
        if (number_at(entry, 0, 2, order) == ORIENTATION)
            return number_at(entry, 8, number_at(entry, 2, 2, order) == LONG ? 4 : 2, order);
    }
    return -1;
}

static int64_t xmp_orientation(Bytes xmp) {
    static const char name[] = "tiff:Orientation";
    const uint8_t *found = xmp.length ? memmem(xmp.data, xmp.length, name, sizeof name - 1) : NULL;
    if (!found)
        return -1;
    Bytes rest = after(xmp, (size_t)(found - xmp.data) + sizeof name - 1);
    size_t gap = HAS(rest, 0, "=\"") ? 2 : HAS(rest, 0, ">");
    return gap ? (int64_t)number_at(rest, gap, 1, BIG) - '0' : -1;
}

/* Of a file that we don't read. */
static const char *format_name(Bytes file) {
    return HAS(file, 0, "GIF8")                             ? "GIF"
           : HAS(file, 4, "ftypavi")                        ? "AVIF"
           : HAS(file, 4, "ftyphei")                        ? "HEIC"
           : HAS(file, 0, "II*\0") || HAS(file, 0, "MM\0*") ? "TIFF"
           : HAS(file, 0, "BM")                             ? "BMP"
           : HAS(file, 0, "%PDF")                           ? "PDF"
           : HAS(file, 0, "<svg") || HAS(file, 0, "<?xml")  ? "SVG"
                                                            : NULL;
}

bool image_read_header(const void *data, size_t bytes, ImageHeader *header, Error *error) {
    if (!bytes)
        return error_set(error, "the file is empty");
    if (bytes > MAX_IMAGE_BYTES)
        return error_set(error, "the file is larger than %d MiB", MAX_IMAGE_BYTES >> 20);
    Bytes file = {data, bytes};
    Findings found = {.exif = after(file, bytes), .xmp = after(file, bytes)}; /* both empty */
    ImageFormat format;
    if (HAS(file, 0, "\xFF\xD8\xFF"))
        format = IMAGE_JPEG, walk_jpeg(file, &found);
    else if (HAS(file, 0, "\x89PNG\r\n\x1A\n"))
        format = IMAGE_PNG, walk_png(file, &found);
    else if (HAS(file, 0, "RIFF") && HAS(file, 8, "WEBP"))
        format = IMAGE_WEBP, walk_webp(file, &found);
    else if (format_name(file))
        return error_set(error, "%s is not supported; send JPEG, PNG or WebP", format_name(file));
    else
        return error_set(error, "the file is no JPEG, PNG or WebP");

    if (!found.width || !found.height)
        return error_set(error, "the file's header is damaged or cut short");
    if (MAX(found.width, found.height) > MAX_IMAGE_SIDE ||
        (uint64_t)found.width * found.height > MAX_IMAGE_PIXELS)
        return error_set(error,
                         "it has %u x %u pixels, and the most is %d megapixels, or %d along a side",
                         found.width, found.height, MAX_IMAGE_PIXELS / 1000000, MAX_IMAGE_SIDE);
    int64_t orientation = exif_orientation(found.exif);
    if (orientation < 0)
        orientation = xmp_orientation(found.xmp);
    if (orientation < 1 || orientation > 8)
        orientation = 1;
    bool is_turned = orientation >= 5;
    *header = (ImageHeader){format, (int)(is_turned ? found.height : found.width),
                            (int)(is_turned ? found.width : found.height), (int)orientation};
    return true;
}
