/* Checked reading of a request's JSON. A member that is absent or null leaves *out as it was; any
 * other that doesn't fit is a fault that names it. */
#pragma once

#include "request.h"

/* A value in the body, and the way to it. */
typedef struct {
    json_object *value;
    char path[96];
    Fault *fault;
} Field;

/* Parses a body, which must be an object. The caller releases root->value in any case. An
 * integer beyond 64 bits becomes a float that is written back as it was spelled. */
bool field_parse(Span body, Field *root, Fault *fault);

Field field_member(const Field *object, const char *key);
Field field_item(const Field *array, size_t index);

/* The fault's text is the field's path and then `format`. */
void field_format(const Field *field, FaultKind kind, const char *format, ...) PRINTF_LIKE(3, 4);
#define field_invalid(field, ...) (field_format(field, FAULT_INVALID, __VA_ARGS__), false)
#define field_unsupported(field, ...) (field_format(field, FAULT_UNSUPPORTED, __VA_ARGS__), false)

bool field_is(const Field *field, json_type type);
bool field_equals(const Field *field, const char *text);
Span field_text(const Field *string); /* empty unless it is one */

/* A fault unless it is of this type, or for field_allow() absent. */
bool field_require(const Field *field, json_type type);
bool field_allow(const Field *field, json_type type);

bool field_integer(const Field *field, int64_t least, int64_t most, int64_t *out);

/* Members of `object`. */
bool field_read_flag(const Field *object, const char *key, bool *out);
bool field_read_float(const Field *object, const char *key, double least, double most, float *out);
bool field_read_int(const Field *object, const char *key, int least, int most, int *out);
bool field_read_bits(const Field *object, const char *key, uint64_t *out); /* signed or not */
bool field_read_count(const Field *object, const char *key, int least, int *out); /* saturates */

/* A member that must be a string, or may be absent. *out is empty unless it is a string. */
bool field_require_text(const Field *object, const char *key, Span *out);
bool field_allow_text(const Field *object, const char *key, Span *out);

/* Appends a string member. */
bool field_append_text(const Field *object, const char *key, Buffer *text);

/* Refuses the first of these members that asks for anything. `keys` ends with NULL. */
bool field_refuse_any(const Field *object, const char *const *keys, const char *reason);
