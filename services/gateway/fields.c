#include "fields.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "base/utf8.h"

/* Parsed, a two-byte value can take hundreds, so the body's size alone doesn't bound memory. */
enum { MAX_VALUES = 500000 };

/* Over by one for each empty array or object. */
static size_t count_values(Span json) {
    size_t count = 1;
    bool in_string = false;
    for (size_t i = 0; i < json.length; i++) {
        char byte = json.data[i];
        if (byte == '"')
            in_string = !in_string;
        else if (in_string)
            i += byte == '\\';
        else
            count += byte == ',' || byte == '[' || byte == '{';
    }
    return count;
}

bool field_parse(Span body, Field *root, Fault *fault) {
    *root = (Field){.fault = fault};
    if (count_values(body) > MAX_VALUES)
        return fault_set(fault, FAULT_TOO_LARGE, "The body holds more than %d JSON values.",
                         MAX_VALUES);
    size_t valid = utf8_valid_length(body.data, body.length);
    if (valid < body.length)
        return fault_set(fault, FAULT_INVALID, "The body is invalid JSON: byte %zu is not UTF-8.",
                         valid);
    Error error;
    if (!json_parse(body.data, body.length, &root->value, &error))
        return fault_set(fault, FAULT_INVALID, "The body is %s.", error.text);
    return field_is(root, json_type_object) ||
           fault_set(fault, FAULT_INVALID, "The body must be a JSON object.");
}

static PRINTF_LIKE(3, 4) Field
    child_of(const Field *parent, json_object *value, const char *format, ...) {
    Field child = *parent;
    child.value = value;
    size_t length = strlen(child.path);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(child.path + length, sizeof child.path - length, format, arguments);
    va_end(arguments);
    return child;
}

Field field_member(const Field *object, const char *key) {
    return child_of(object, json_member(object->value, key), "%s%s", *object->path ? "." : "", key);
}

Field field_item(const Field *array, size_t index) {
    return child_of(array, json_object_array_get_idx(array->value, index), "[%zu]", index);
}

void field_format(const Field *field, FaultKind kind, const char *format, ...) {
    Error complaint;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(complaint.text, sizeof complaint.text, format, arguments);
    va_end(arguments);
    fault_format(field->fault, kind, "'%s' %s.", field->path, complaint.text);
    snprintf(field->fault->field, sizeof field->fault->field, "%s", field->path);
}

bool field_is(const Field *field, json_type type) {
    return json_object_is_type(field->value, type);
}

bool field_equals(const Field *field, const char *text) {
    return field_is(field, json_type_string) && span_equals(field_text(field), text);
}

Span field_text(const Field *string) {
    return (Span){json_object_get_string(string->value),
                  (size_t)json_object_get_string_len(string->value)};
}

bool field_require(const Field *field, json_type type) {
    const char *article = type == json_type_array || type == json_type_object ? "an" : "a";
    return field_is(field, type) ||
           field_invalid(field, "%smust be %s %s", field->value ? "" : "is required, and ", article,
                         json_type_to_name(type));
}

bool field_allow(const Field *field, json_type type) {
    return !field->value || field_require(field, type);
}

bool field_integer(const Field *field, int64_t least, int64_t most, int64_t *out) {
    double number = json_is_number(field->value) ? json_object_get_double(field->value) : NAN;
    /* Some clients write every number as a float. */
    if (!field_is(field, json_type_int) && !(number == floor(number) && fabs(number) < 0x1p63))
        return field_invalid(field, "must be an integer");
    *out = json_object_get_int64(field->value);
    if (*out >= least && *out <= most)
        return true;
    return most == INT64_MAX
               ? field_invalid(field, "must be at least %" PRId64, least)
               : field_invalid(field, "must be from %" PRId64 " to %" PRId64, least, most);
}

bool field_read_flag(const Field *object, const char *key, bool *out) {
    Field field = field_member(object, key);
    *out = json_flag(object->value, key, *out);
    return field_allow(&field, json_type_boolean);
}

bool field_read_float(const Field *object, const char *key, double least, double most, float *out) {
    Field field = field_member(object, key);
    if (!field.value)
        return true;
    double number = json_number(object->value, key, NAN);
    if (!(number >= least && number <= most))
        return field_invalid(&field, "must be a number from %g to %g", least, most);
    *out = (float)number;
    return true;
}

bool field_read_count(const Field *object, const char *key, int least, int *out) {
    Field field = field_member(object, key);
    int64_t count = *out;
    if (field.value && !field_integer(&field, least, INT64_MAX, &count))
        return false;
    *out = (int)MIN(count, INT_MAX);
    return true;
}
