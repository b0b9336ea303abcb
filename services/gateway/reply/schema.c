#include "schema.h"

#include "base/memory.h"

json_object *schema_find_function(const json_object *tools, Span name) {
    for (size_t i = 0; i < json_count(tools); i++) {
        json_object *function = json_member(json_object_array_get_idx(tools, i), "function");
        if (span_equals(name, json_text(function, "name", "")))
            return function;
    }
    return NULL;
}

Parameter schema_find_parameter(const json_object *function, Span key) {
    char *name = xasprintf("%.*s", (int)key.length, key.data);
    Parameter found =
        types_of_parameter(json_member(function, "parameters"), name, &(int64_t){INT64_MAX});
    free(name);
    return found;
}
