#include "output.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../cli/results.h"
#include "base/buffer.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/version.h"
#include "model/pipeline.h"

/* The folder */

#define STAGING_SUFFIX ".coppice-incomplete"

typedef bool FileAction(int folder, const char *name);

/* A folder within comes after its own files. Stops at the first failure, whose cause is in errno.
 */
static bool for_each_file(int folder, FileAction *action) {
    AUTO(buffer_free) Buffer names = {0};
    bool ok = file_list_open_folder(folder, &names);
    FOR_EACH_NAME(name, &names) {
        if (!ok)
            break;
        int inner = openat(folder, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
        ok = (inner < 0 || for_each_file(inner, action)) && action(folder, name);
        file_close(&inner);
    }
    return ok;
}

static bool remove_file(int folder, const char *name) {
    return unlinkat(folder, name, 0) == 0 ||
           (errno == EISDIR && unlinkat(folder, name, AT_REMOVEDIR) == 0);
}

static bool flush_file(int folder, const char *name) {
    int fd = openat(folder, name, O_RDONLY | O_CLOEXEC);
    bool ok = fd >= 0 && fsync(fd) == 0;
    return fd >= 0 && close(fd) == 0 && ok;
}

static bool check_absent(const char *target, Error *error) {
    return lstat(target, &(struct stat){0}) != 0 ||
           error_set(error, "%s exists already; remove it, or choose another --output", target);
}

bool staging_open(Staging *staging, const char *target, Error *error) {
    int length = (int)strlen(target);
    while (length > 1 && target[length - 1] == '/')
        length--;
    *staging = (Staging){xasprintf("%.*s", length, target),
                         xasprintf("%.*s" STAGING_SUFFIX, length, target), -1};
    if (!check_absent(staging->target, error) || !file_make_folders(staging->path, 0777, error))
        return false;
    int fd = open(staging->path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return error_set(error, "can't open %s: %s", staging->path, strerror(errno));
    /* A run that has just finished has renamed the folder that was opened. */
    bool is_taken = flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (is_taken || !check_absent(staging->target, error)) {
        close(fd);
        return is_taken && error_set(error, "another run is writing %s", staging->target);
    }
    staging->fd = fd;
    return for_each_file(staging->fd, remove_file) ||
           error_set(error, "can't empty %s: %s", staging->path, strerror(errno));
}

bool staging_flush(const Staging *staging, Error *error) {
    return (for_each_file(staging->fd, flush_file) && fsync(staging->fd) == 0) ||
           error_set(error, "can't write %s: %s", staging->path, strerror(errno));
}

bool staging_commit(Staging *staging, Error *error) {
    if (!staging_flush(staging, error))
        return false;
    /* This replaces nothing but an empty folder. If it fails, the work is worth keeping. */
    bool ok = rename(staging->path, staging->target) == 0 ||
              error_set(error, "the checkpoint is complete in %s, but can't be renamed to %s: %s",
                        staging->path, staging->target, strerror(errno));
    flush_file(staging->fd, "..");
    file_close(&staging->fd);
    return ok;
}

void staging_close(Staging *staging) {
    if (staging->fd >= 0) {
        for_each_file(staging->fd, remove_file);
        rmdir(staging->path);
        close(staging->fd);
    }
    free(staging->target);
    free(staging->path);
}

/* The safetensors file */

enum { WIDEST_ELEMENT = 8 };

int archive_add(Archive *archive, Tensor tensor) {
    archive->tensors = xrealloc(archive->tensors, (archive->count + 1) * sizeof tensor);
    tensor.name = xstrdup(tensor.name);
    archive->tensors[archive->count] = tensor;
    return archive->count++;
}

static json_object *list_of(const int64_t *numbers, int count) {
    json_object *list = json_object_new_array();
    for (int i = 0; i < count; i++)
        json_object_array_add(list, json_object_new_int64(numbers[i]));
    return list;
}

/* The format allows no gaps, so tensors are aligned by putting those of odd sizes last. */
static void lay_out(Archive *archive, Buffer *out) {
    AUTO_PUT json_object *header = json_object_new_object();
    json_put_text(json_put_object(header, "__metadata__"), "format", "pt");
    int64_t end = 0;
    for (uint64_t unit = WIDEST_ELEMENT; unit > 0; unit /= 2) {
        for (Tensor *t = archive->tensors; t < archive->tensors + archive->count; t++) {
            if (t->bytes % unit != 0 || (unit < WIDEST_ELEMENT && t->bytes % (2 * unit) == 0))
                continue;
            int64_t range[] = {end, end + (int64_t)t->bytes};
            json_object *entry = json_put_object(header, t->name);
            json_put_text(entry, "dtype", t->dtype);
            json_object_object_add(entry, "shape", list_of(t->shape, t->rank));
            json_object_object_add(entry, "data_offsets", list_of(range, 2));
            t->offset = end;
            end = range[1];
        }
    }
    const char *text = json_object_to_json_string_ext(header, JSON_C_TO_STRING_PLAIN);
    uint64_t length = ROUND_UP(strlen(text), WIDEST_ELEMENT);
    buffer_add(out, &length, sizeof length);
    buffer_printf(out, "%-*s", (int)length, text);
    for (int i = 0; i < archive->count; i++)
        archive->tensors[i].offset += out->length;
    archive->bytes = out->length + end;
}

static bool write_at(const Archive *archive, uint64_t offset, const char *data, size_t bytes,
                     Error *error) {
    for (size_t done = 0; done < bytes;) {
        ssize_t count = pwrite(archive->fd, data + done, bytes - done, (off_t)(offset + done));
        if (count < 0 && errno != EINTR)
            return error_set(error, "can't write %s: %s", archive->path, strerror(errno));
        done += MAX(count, 0);
    }
    return true;
}

bool archive_create(Archive *archive, const char *folder, const char *name, Error *error) {
    archive->path = xasprintf("%s/%s", folder, name);
    archive->fd = open(archive->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (archive->fd < 0)
        return error_set(error, "can't make %s: %s", archive->path, strerror(errno));
    AUTO(buffer_free) Buffer header = {0};
    lay_out(archive, &header);
    bool ok = fallocate(archive->fd, 0, 0, (off_t)archive->bytes) == 0 || errno == EOPNOTSUPP ||
              error_set(error, "can't reserve %.1f MB for %s: %s", (double)archive->bytes / 1e6,
                        archive->path, strerror(errno));
    return ok && write_at(archive, 0, header.data, header.length, error);
}

bool archive_write(const Archive *archive, int tensor, uint64_t first, const void *data,
                   size_t bytes, Error *error) {
    REQUIRE(first + bytes <= archive->tensors[tensor].bytes);
    return write_at(archive, archive->tensors[tensor].offset + first, data, bytes, error);
}

void archive_close(Archive *archive) {
    if (archive->path && archive->fd >= 0)
        close(archive->fd);
    for (int i = 0; i < archive->count; i++)
        free(archive->tensors[i].name);
    free(archive->tensors);
    free(archive->path);
}

/* The other files */

static const char *const companions[] = {
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    MODULES_FILE,
    "LICENSE",
    "NOTICE",
};

static bool copy_if_present(const char *source, const char *folder, const char *name,
                            Error *error) {
    FilePath path = file_path("%s/%s", source, name);
    AUTO(buffer_free) Buffer text = {0};
    FilePath parent = file_path("%s/%.*s", folder, (int)(basename(name) - name), name);
    return !file_exists(path.text) ||
           (file_read_text(path.text, &text, error) &&
            file_make_folders(parent.text, 0777, error) &&
            file_write_in(folder, name, buffer_text(&text), text.length, error));
}

static void add_producer(json_object *parent) {
    json_object *producer = json_put_object(parent, "producer");
    json_put_text(producer, "name", "coppice");
    json_put_text(producer, "version", coppice_version);
}

static void add_scheme(json_object *parent, const char *key, int bits) {
    json_object *scheme = json_put_object(parent, key);
    json_object_object_add(scheme, "dynamic", json_object_new_boolean(false));
    json_object_object_add(scheme, "num_bits", json_object_new_int(bits));
    json_put_text(scheme, "type", "float");
    if (bits == 4)
        json_object_object_add(scheme, "group_size", json_object_new_int(NVFP4_BLOCK));
}

static const char *algorithm(const Metadata *metadata) {
    return metadata->is_w4a4 ? "NVFP4" : "W4A16_NVFP4";
}

/* Other engines believe the flag, and would drop the head. */
static void untie(json_object *config) {
    if (json_flag(config, "tie_word_embeddings", false))
        json_object_object_add(config, "tie_word_embeddings", json_object_new_boolean(false));
}

static void describe_in_config(json_object *config, const Metadata *metadata) {
    if (metadata->has_own_head) {
        untie(config);
        untie(json_member(config, "text_config"));
    }
    if (metadata->is_qwen3_reranker)
        json_object_object_add(config, RERANKER_KEY, json_object_new_boolean(true));
    json_object *quantization = json_put_object(config, "quantization_config");
    json_object *group = json_put_object(json_put_object(quantization, "config_groups"), "group_0");
    if (metadata->is_w4a4)
        add_scheme(group, "input_activations", 4);
    add_scheme(group, "weights", 4);
    json_object_array_add(json_put_array(group, "targets"), json_object_new_string("Linear"));
    json_object_object_add(quantization, "ignore", json_object_get(metadata->excluded));
    json_put_text(quantization, "quant_algo", algorithm(metadata));
    if (metadata->is_calibrated)
        add_scheme(quantization, "kv_cache_scheme", 8);
    add_producer(quantization);
    json_put_text(quantization, "quant_method", "modelopt");
}

static json_object *describe_apart(const Metadata *metadata) {
    json_object *root = json_object_new_object();
    add_producer(root);
    json_object *quantization = json_put_object(root, "quantization");
    json_put_text(quantization, "quant_algo", algorithm(metadata));
    json_put_text(quantization, "kv_cache_quant_algo", metadata->is_calibrated ? "FP8" : NULL);
    json_object_object_add(quantization, "group_size", json_object_new_int(NVFP4_BLOCK));
    json_object_object_add(quantization, "exclude_modules", json_object_get(metadata->excluded));
    return root;
}

bool metadata_write(const char *source, const char *folder, const Metadata *metadata,
                    Error *error) {
    for (size_t i = 0; i < COUNT_OF(companions); i++)
        if (!copy_if_present(source, folder, companions[i], error))
            return false;
    AUTO(buffer_free) Buffer modules = {0};
    if (!pipeline_list_files(source, &modules, error))
        return false;
    FOR_EACH_NAME(name, &modules)
        if (!copy_if_present(source, folder, name, error))
            return false;
    AUTO_PUT json_object *config =
        json_read_object(file_path("%s/config.json", source).text, error);
    AUTO_PUT json_object *apart = describe_apart(metadata);
    if (config)
        describe_in_config(config, metadata);
    return config &&
           results_write(file_path("%s/hf_quant_config.json", folder).text, apart, error) &&
           results_write(file_path("%s/config.json", folder).text, config, error);
}
