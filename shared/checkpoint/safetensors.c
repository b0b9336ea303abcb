#include "checkpoint/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/floats.h"
#include "base/json.h"
#include "base/memory.h"

enum { MAX_HEADER_BYTES = 100000000 }; /* the format's own limit */

typedef struct {
    char *path;
    int fd;
} Shard;

struct Safetensors {
    Shard *shards;
    Tensor *tensors; /* by name */
    size_t shard_count, tensor_count;
};

static bool read_at(int fd, void *out, size_t bytes, uint64_t offset, Error *error) {
    for (size_t done = 0; done < bytes;) {
        ssize_t count = pread(fd, (char *)out + done, bytes - done, (off_t)(offset + done));
        if (count == 0)
            return error_set(error, "the file is truncated");
        if (count < 0 && errno != EINTR)
            return error_set(error, "%s", strerror(errno));
        done += MAX(count, 0);
    }
    return true;
}

/* -1 unless the element is a whole number that is not negative. */
static int64_t natural_at(const json_object *array, size_t index) {
    const json_object *value = json_object_array_get_idx(array, index);
    return json_object_is_type(value, json_type_int) ? MAX(json_object_get_int64(value), -1) : -1;
}

static bool parse_tensor(const json_object *entry, uint64_t data_start, uint64_t file_bytes,
                         Tensor *tensor, Error *error) {
    static const char *const float_types[] = {
        [FORMAT_F32] = "F32", [FORMAT_F16] = "F16", [FORMAT_BF16] = "BF16"};
    snprintf(tensor->dtype, sizeof tensor->dtype, "%s", json_text(entry, "dtype", "unknown"));
    for (size_t i = 0; i < COUNT_OF(float_types); i++) {
        if (strcmp(tensor->dtype, float_types[i]) == 0) {
            tensor->is_float = true;
            tensor->format = (Format)i;
        }
    }

    const json_object *shape = json_typed(entry, "shape", json_type_array);
    const json_object *range = json_member(entry, "data_offsets");
    if (!shape || json_count(shape) > MAX_RANK || json_count(range) != 2)
        return error_set(error, "its shape or data_offsets is malformed");
    int64_t start = natural_at(range, 0), end = natural_at(range, 1);
    if (start < 0 || end < start)
        return error_set(error, "its data_offsets is malformed");
    if ((uint64_t)end > file_bytes - data_start)
        return error_set(error,
                         "it ends at byte %" PRIu64 " of %" PRIu64 ", so the file is truncated",
                         data_start + end, file_bytes);
    tensor->offset = data_start + start;
    tensor->bytes = end - start;

    uint64_t bytes = format_code_bytes(tensor->format, 1);
    tensor->rank = (int)json_count(shape);
    for (int i = 0; i < tensor->rank; i++) {
        tensor->shape[i] = natural_at(shape, i);
        if (tensor->shape[i] < 0 || __builtin_mul_overflow(bytes, tensor->shape[i], &bytes))
            return error_set(error, "its shape is malformed");
    }
    return !tensor->is_float || bytes == tensor->bytes ||
           error_set(error, "its shape needs %" PRIu64 " bytes, but it has %" PRIu64, bytes,
                     tensor->bytes);
}

static bool add_tensors(Safetensors *files, const Shard *shard, json_object *header,
                        uint64_t data_start, uint64_t file_bytes, Error *error) {
    if (!json_object_is_type(header, json_type_object))
        return error_set(error, "its header is not a JSON object");
    size_t most = files->tensor_count + json_object_object_length(header);
    files->tensors = xrealloc(files->tensors, most * sizeof(Tensor));
    json_object_object_foreach(header, name, entry) {
        if (strcmp(name, "__metadata__") == 0)
            continue;
        Tensor *tensor = &files->tensors[files->tensor_count++];
        *tensor = (Tensor){.name = xstrdup(name), .path = shard->path, .fd = shard->fd};
        if (!parse_tensor(entry, data_start, file_bytes, tensor, error))
            return error_wrap(error, "tensor %s", name);
    }
    return true;
}

static bool read_header(Safetensors *files, const Shard *shard, Error *error) {
    struct stat status;
    if (shard->fd < 0 || fstat(shard->fd, &status) != 0)
        return error_set(error, "%s", strerror(errno));
    uint64_t length = 0;
    if (!read_at(shard->fd, &length, sizeof length, 0, error))
        return false;
    if (memcmp(&length, "version ", sizeof length) == 0)
        return error_set(error, "it is a Git LFS pointer, not the weights; run `git lfs pull`");
    if (length > MAX_HEADER_BYTES)
        return error_set(error, "it is not a safetensors file");
    char *text = xmalloc(length);
    json_object *header = NULL;
    bool ok = read_at(shard->fd, text, length, sizeof length, error) &&
              (json_parse(text, length, &header, error) || error_wrap(error, "its header")) &&
              add_tensors(files, shard, header, sizeof length + length, status.st_size, error);
    json_object_put(header);
    free(text);
    return ok;
}

/* Does nothing for a shard that is already open. */
static bool add_shard(Safetensors *files, const char *folder, const char *name, Error *error) {
    char *path = xasprintf("%s/%s", folder, name);
    for (size_t i = 0; i < files->shard_count; i++) {
        if (strcmp(path, files->shards[i].path) == 0) {
            free(path);
            return true;
        }
    }
    files->shards = xrealloc(files->shards, (files->shard_count + 1) * sizeof(Shard));
    Shard *shard = &files->shards[files->shard_count++];
    *shard = (Shard){path, open(path, O_RDONLY | O_CLOEXEC)};
    return read_header(files, shard, error) || error_wrap(error, "%s", path);
}

static bool add_listed_shards(Safetensors *files, const char *folder, const char *index_path,
                              Error *error) {
    json_object *index = json_read_object(index_path, error);
    json_object *map = json_typed(index, "weight_map", json_type_object);
    bool ok = index && (map || error_set(error, "%s: \"weight_map\" is missing", index_path));
    if (ok) {
        json_object_object_foreach(map, tensor, file) {
            const char *name = json_object_get_string(file);
            ok = name && !strchr(name, '/')
                     ? add_shard(files, folder, name, error)
                     : error_set(error, "%s: tensor %s is not in a file of this folder", index_path,
                                 tensor);
            if (!ok)
                break;
        }
    }
    json_object_put(index);
    return ok;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const Tensor *)a)->name, ((const Tensor *)b)->name);
}

Safetensors *safetensors_open(const char *folder, Error *error) {
    Safetensors *files = xcalloc(1, sizeof *files);
    files->tensors = xmalloc(0);
    char *single = xasprintf("%s/model.safetensors", folder);
    char *index = xasprintf("%s.index.json", single);
    bool ok = file_exists(index) && !file_exists(single)
                  ? add_listed_shards(files, folder, index, error)
                  : add_shard(files, folder, "model.safetensors", error);
    free(index);
    free(single);
    if (!ok) {
        safetensors_close(files);
        return NULL;
    }
    qsort(files->tensors, files->tensor_count, sizeof(Tensor), compare_names);
    return files;
}

void safetensors_close(Safetensors *files) {
    if (!files)
        return;
    for (size_t i = 0; i < files->tensor_count; i++)
        free(files->tensors[i].name);
    for (size_t i = 0; i < files->shard_count; i++) {
        if (files->shards[i].fd >= 0)
            close(files->shards[i].fd);
        free(files->shards[i].path);
    }
    free(files->tensors);
    free(files->shards);
    free(files);
}

const Tensor *safetensors_find(const Safetensors *files, const char *name) {
    return bsearch(&(Tensor){.name = (char *)name}, files->tensors, files->tensor_count,
                   sizeof(Tensor), compare_names);
}

static bool all_finite(const float *values, int count) {
    uint32_t carries = 0; /* only an exponent of all ones carries into the top bit */
    for (int i = 0; i < count; i++)
        carries |= (float_to_bits(values[i]) & 0x7F800000) + 0x00800000;
    return carries >> 31 == 0;
}

bool tensor_read(const Tensor *tensor, size_t first, int count, float *values, Error *error) {
    size_t size = format_code_bytes(tensor->format, 1);
    REQUIRE(tensor->is_float && (first + count) * size <= tensor->bytes);
    Band stored = band_new(tensor->format, 1, count);
    bool ok = read_at(tensor->fd, stored.codes, count * size, tensor->offset + first * size, error);
    if (ok)
        band_decode_row(&stored, 0, values);
    band_free(&stored);
    ok = ok && (all_finite(values, count) || error_set(error, "it holds a NaN or an infinity"));
    return ok || error_wrap(error, "%s: tensor %s", tensor->path, tensor->name);
}

void safetensors_forget(const Safetensors *files) {
    for (size_t i = 0; i < files->shard_count; i++)
        posix_fadvise(files->shards[i].fd, 0, 0, POSIX_FADV_DONTNEED);
}
