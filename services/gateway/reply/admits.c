#include "admits.h"

#include <math.h>

#include "grammar/types.h"

enum { MAX_DEPTH = 512 };

typedef struct {
    json_object *root;
    const json_object *unfinished; /* an object that may yet get more members */
    long steps;
    int depth;
} Judge;

static bool admits(Judge *judge, json_object *schema, json_object *value);

static bool is_within(const json_object *schema, const char *least, const char *most, double n) {
    return !(n < json_number(schema, least, NAN)) && !(n > json_number(schema, most, NAN));
}

static bool admits_number(const json_object *schema, double number) {
    double multiples = number / json_number(schema, "multipleOf", NAN);
    /* Beyond this, doubles can't tell a bound from its neighbour. */
    bool is_exact = fabs(number) < 0x1p53;
    return !is_exact || (is_within(schema, "minimum", "maximum", number) &&
                         !(number <= json_number(schema, "exclusiveMinimum", NAN)) &&
                         !(number >= json_number(schema, "exclusiveMaximum", NAN)) &&
                         !(fabs(multiples - round(multiples)) > 1e-9 * fabs(multiples)));
}

static bool admits_string(Judge *judge, const json_object *schema, json_object *value) {
    if (!json_member(schema, "minLength") && !json_member(schema, "maxLength"))
        return true;
    const char *text = json_object_get_string(value);
    int length = json_object_get_string_len(value), characters = 0;
    for (int i = 0; i < length; i++)
        characters += (text[i] & 0xC0) != 0x80;
    judge->steps -= length / 16;
    return is_within(schema, "minLength", "maxLength", characters);
}

static bool admits_array(Judge *judge, const json_object *schema, json_object *array) {
    json_object *first = json_member(schema, "prefixItems"), *rest = json_member(schema, "items");
    if (json_object_is_type(rest, json_type_array))
        first = rest, rest = json_member(schema, "additionalItems");
    for (size_t i = 0; i < json_count(array) && judge->steps > 0; i++)
        if (!admits(judge, i < json_count(first) ? json_object_array_get_idx(first, i) : rest,
                    json_object_array_get_idx(array, i)))
            return false;
    return is_within(schema, "minItems", "maxItems", (double)json_count(array));
}

static bool admits_object(Judge *judge, const json_object *schema, json_object *object) {
    json_object *properties = json_member(schema, "properties");
    json_object *required = json_member(schema, "required");
    json_object *others = json_member(schema, "patternProperties")
                              ? NULL
                              : json_member(schema, "additionalProperties");
    json_object_object_foreach(object, key, member) {
        json_object *property = json_member(properties, key);
        if (!admits(judge, property ? property : others, member))
            return false;
    }
    if (object == judge->unfinished)
        return true;
    for (size_t i = 0; i < json_count(required); i++, judge->steps--) {
        const char *name = json_object_get_string(json_object_array_get_idx(required, i));
        if (name && !json_object_object_get_ex(object, name, NULL))
            return false;
    }
    return is_within(schema, "minProperties", "maxProperties", json_object_object_length(object));
}

/* json-c tells 1 from 1.0, so containers are compared only by type. */
static bool may_equal(json_object *a, json_object *b) {
    if (json_is_number(a) && json_is_number(b))
        return json_object_get_double(a) == json_object_get_double(b);
    json_type type = json_object_get_type(a);
    return type == json_type_object || type == json_type_array ? json_object_is_type(b, type)
                                                               : json_object_equal(a, b);
}

static bool is_listed(Judge *judge, const json_object *schema, json_object *value) {
    json_object *listed = json_typed(schema, "enum", json_type_array), *only;
    if (json_object_object_get_ex(schema, "const", &only) && !may_equal(only, value))
        return false;
    for (size_t i = 0; i < json_count(listed); i++, judge->steps--)
        if (may_equal(json_object_array_get_idx(listed, i), value))
            return true;
    return !listed;
}

/* To a validator, 2.0 is an integer. */
static unsigned type_of(const json_object *value) {
    if (!json_is_number(value))
        return types_of_value(value);
    double number = json_object_get_double(value);
    return number == floor(number) ? IS_INTEGER : IS_FRACTION;
}

static bool admits_by_own_keywords(Judge *judge, const json_object *schema, json_object *value) {
    unsigned types = types_named(schema, NULL);
    if ((types && !(types & type_of(value))) || !is_listed(judge, schema, value))
        return false;
    switch (json_object_get_type(value)) {
    case json_type_int:
    case json_type_double:
        return admits_number(schema, json_object_get_double(value));
    case json_type_string:
        return admits_string(judge, schema, value);
    case json_type_array:
        return admits_array(judge, schema, value);
    case json_type_object:
        return admits_object(judge, schema, value);
    default:
        return true;
    }
}

static bool admits_by_any(Judge *judge, const json_object *branches, json_object *value) {
    for (size_t i = 0; i < json_count(branches); i++)
        if (admits(judge, json_object_array_get_idx(branches, i), value))
            return true;
    return !json_count(branches);
}

static bool admits_by_all(Judge *judge, const json_object *branches, json_object *value) {
    for (size_t i = 0; i < json_count(branches); i++)
        if (!admits(judge, json_object_array_get_idx(branches, i), value))
            return false;
    return true;
}

static bool admits(Judge *judge, json_object *schema, json_object *value) {
    if (--judge->steps < 0 || judge->depth == MAX_DEPTH || !schema)
        return true;
    if (json_object_is_type(schema, json_type_boolean))
        return json_object_get_boolean(schema);
    if (!value && json_flag(schema, "nullable", false))
        return true;
    judge->depth++;
    bool admitted = admits_by_own_keywords(judge, schema, value) &&
                    admits(judge, reference_target(judge->root, schema), value) &&
                    admits_by_all(judge, json_member(schema, "allOf"), value) &&
                    admits_by_any(judge, json_member(schema, "anyOf"), value) &&
                    admits_by_any(judge, json_member(schema, "oneOf"), value);
    judge->depth--;
    return admitted;
}

bool schema_may_admit(const json_object *function, json_object *arguments, bool complete,
                      long *steps) {
    Judge judge = {json_member(function, "parameters"), complete ? NULL : arguments, *steps, 0};
    bool admitted = admits(&judge, judge.root, arguments);
    *steps = judge.steps;
    return admitted;
}
