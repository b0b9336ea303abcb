#include "fields.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>

#include "base/utf8.h"

/* Parsed, a two-byte value can take hundreds, so the body's size alone doesn't bound memory. */
enum { MAX_VALUES = 500000 };

bool field_parse(Span body, Field *root, Fault *fault) {
    *root = (Field){.fault = fault};
    *fault = (Fault){0};
    if (span_starts_with(body, "\xEF\xBB\xBF")) /* a byte order mark */
        body = (Span){body.data + 3, body.length - 3};
    if (!body.length)
        return fault_set(fault, FAULT_INVALID, "The body is invalid JSON: it is empty.");
    if (span_starts_with(body, "\xFF\xFE") || span_starts_with(body, "\xFE\xFF") ||
        memchr(body.data, 0, MIN(body.length, 2)))
        return fault_set(fault, FAULT_ENCODING, "The body looks like UTF-16; send it as UTF-8.");
    size_t valid = utf8_valid_length(body.data, body.length), left = MAX_VALUES + 1;
    if (valid < body.length)
        return fault_set(fault, FAULT_INVALID, "The body is invalid JSON: byte %zu is not UTF-8.",
                         valid);
    Error error;
    if (!json_parse_within(body.data, body.length, &left, &root->value, &error))
        return left ? fault_set(fault, FAULT_INVALID, "The body is %s.", error.text)
                    : fault_set(fault, FAULT_TOO_LARGE, "The body holds more than %d JSON values.",
                                MAX_VALUES);
    return field_is(*root, json_type_object) ||
           fault_set(fault, FAULT_INVALID, "The body must be a JSON object.");
}

/* A long history makes a million of these, so it does without printf. */
static void extend_path(Field *field, const char *text) {
    size_t length = strlen(field->path);
    *(char *)mempcpy(field->path + length, text, strnlen(text, sizeof field->path - 1 - length)) =
        '\0';
}

Field field_member(Field object, const char *key) {
    object.value = json_member(object.value, key);
    extend_path(&object, *object.path ? "." : "");
    extend_path(&object, key);
    return object;
}

Field field_item(Field array, size_t index) {
    array.value = json_object_array_get_idx(array.value, index);
    array.next = index + 1;
    char subscript[24];
    snprintf(subscript, sizeof subscript, "[%zu]", index);
    extend_path(&array, subscript);
    return array;
}

bool field_next(Field array, Field *item) {
    if (item->next >= json_count(array.value) || !field_ok(array))
        return false;
    *item = field_item(array, item->next);
    return true;
}

Field field_typed(Field object, const char *key, json_type type) {
    Field member = field_member(object, key);
    field_allow(member, type);
    return member;
}

Field field_find(Field object, const char *path) {
    const char *dot = strchr(path, '.');
    if (!dot)
        return field_member(object, path);
    char key[sizeof object.path];
    snprintf(key, sizeof key, "%.*s", (int)(dot - path), path);
    return field_member(field_typed(object, key, json_type_object), dot + 1);
}

void field_fail(Field field, FaultKind kind, const char *format, ...) {
    if (!field_ok(field))
        return;
    Error complaint;
    FORMAT_INTO(complaint.text, format);
    *field.fault = fault_of(kind, "'%s' %s.", field.path, complaint.text);
    snprintf(field.fault->field, sizeof field.fault->field, "%s", field.path);
}

bool field_is_empty(Field field) {
    return !field.value || field_equals(field, "") ||
           (field_is(field, json_type_array) && !json_count(field.value));
}

Span field_text(Field string) {
    return span_of_json(string.value);
}

bool field_require(Field field, json_type type) {
    const char *article = type == json_type_array || type == json_type_object ? "an" : "a";
    if (!field_is(field, type))
        field_invalid(field, "%smust be %s %s", field.value ? "" : "is required, and ", article,
                      json_type_to_name(type));
    return field_is(field, type);
}

bool field_allow(Field field, json_type type) {
    return field.value && field_require(field, type);
}

/* Some clients write every number as a float. NaN for anything but a whole number. */
static double whole_number(Field field) {
    double number = json_is_number(field.value) ? json_object_get_double(field.value) : NAN;
    return number == floor(number) ? number : NAN;
}

static bool fits_int64(Field field) {
    return field_is(field, json_type_int) ? json_object_get_uint64(field.value) <= INT64_MAX
                                          : fabs(whole_number(field)) < 0x1p63;
}

int64_t field_integer(Field field, int64_t least, int64_t most) {
    int64_t number = fits_int64(field) ? json_object_get_int64(field.value) : INT64_MIN;
    if (number >= least && number <= most)
        return number;
    if (isnan(whole_number(field)))
        field_invalid(field, "must be an integer");
    else if (most == INT64_MAX && whole_number(field) < (double)least)
        field_invalid(field, "must be at least %" PRId64, least);
    else
        field_invalid(field, "must be from %" PRId64 " to %" PRId64, least, most);
    return least;
}

int field_int(Field field, int least, int most, int fallback) {
    return field.value ? (int)field_integer(field, least, most) : fallback;
}

int field_count(Field field, int least, int fallback) {
    if (whole_number(field) > INT_MAX)
        return INT_MAX;
    return field.value ? (int)field_integer(field, least, INT64_MAX) : fallback;
}

uint64_t field_bits(Field field, uint64_t fallback) {
    if (fits_int64(field))
        return (uint64_t)json_object_get_int64(field.value);
    if (field_is(field, json_type_int))
        return json_object_get_uint64(field.value);
    if (field.value)
        field_invalid(field, "must be an integer of at most 64 bits");
    return fallback;
}

void field_float(Field field, double least, double most, float *out) {
    double number = json_is_number(field.value) ? json_object_get_double(field.value) : NAN;
    if (number >= least && number <= most)
        *out = (float)number;
    else if (field.value)
        field_invalid(field, "must be a number from %g to %g", least, most);
}

bool field_flag(Field field, bool fallback) {
    return field_allow(field, json_type_boolean) ? json_object_get_boolean(field.value) : fallback;
}

Span field_allow_text(Field object, const char *key) {
    return field_text(field_typed(object, key, json_type_string));
}

Span field_require_text(Field object, const char *key) {
    Field member = field_member(object, key);
    field_require(member, json_type_string);
    return field_text(member);
}
