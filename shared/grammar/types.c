#include "grammar/types.h"

#include <ctype.h>
#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"

/* References can form cycles, and a few lines of them can stand for a huge tree. */
enum { MAX_DEPTH = 64, MAX_VISITS = 4096, MAX_TYPE_NAMES = 16 };

/* Schemas written by hand use Python's names too. */
static unsigned one_type_named(json_object *type) {
    static const struct {
        const char *name, *in_python;
        unsigned types;
    } known[] = {{"string", "str", IS_STRING},   {"integer", "int", IS_INTEGER},
                 {"number", "float", IS_NUMBER}, {"boolean", "bool", IS_BOOLEAN},
                 {"null", "None", IS_NULL},      {"object", "dict", IS_OBJECT},
                 {"array", "list", IS_ARRAY}};
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (json_is(type, known[i].name) || json_is(type, known[i].in_python))
            return known[i].types;
    return 0;
}

unsigned types_named(const json_object *schema, bool *has_unknown) {
    json_object *type = json_member(schema, "type");
    unsigned types = one_type_named(type);
    for (size_t i = 0; i < MIN(json_count(type), MAX_TYPE_NAMES); i++) {
        unsigned one = one_type_named(json_item(type, i));
        if (!one && has_unknown)
            *has_unknown = true;
        types |= one;
    }
    return types;
}

bool schema_says_nothing(json_object *schema) {
    if (json_object_is_type(schema, json_type_object))
        return json_object_object_length(schema) == 0;
    return json_object_is_type(schema, json_type_boolean) && json_object_get_boolean(schema);
}

unsigned types_of_value(const json_object *value) {
    static const unsigned types[] = {
        [json_type_null] = IS_NULL,     [json_type_boolean] = IS_BOOLEAN,
        [json_type_int] = IS_INTEGER,   [json_type_double] = IS_NUMBER,
        [json_type_string] = IS_STRING, [json_type_array] = IS_ARRAY,
        [json_type_object] = IS_OBJECT};
    return types[json_object_get_type(value)];
}

json_object *reference_target(json_object *root, const json_object *schema) {
    const char *text = json_text(schema, "$ref", "");
    if (text[0] != '#' && text[0] != '/') /* litellm leaves out the # */
        return NULL;
    AUTO(buffer_free) Buffer pointer = {0};
    for (const char *at = text + (*text == '#'); *at; at++) {
        bool escape = *at == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2]);
        buffer_add_byte(&pointer,
                        (char)(escape ? strtol((char[]){at[1], at[2], 0}, NULL, 16) : *at));
        at += escape ? 2 : 0;
    }
    json_object *target;
    return json_pointer_get(root, buffer_text(&pointer), &target) == 0 ? target : NULL;
}

typedef struct {
    json_object *root;
    const char *key;
    int64_t work;
    int depth, visits;
    Parameter found;
    bool has_untyped, has_typed; /* among the schemas that describe the parameter */
} Survey;

/* True if the schema's own keywords say nothing of what it looks for. */
typedef bool Visitor(Survey *survey, const json_object *schema);

static bool may_go_on(const Survey *survey) {
    return survey->visits < MAX_VISITS && survey->work >= 0;
}

/* Visits a schema, and every other that describes the same value. True if some choice of branches
 * says nothing. */
static bool walk(Survey *survey, const json_object *schema, Visitor *visit) {
    static const char *const combiners[] = {"allOf", "anyOf", "oneOf"};
    survey->work--;
    if (!schema)
        return true;
    if (survey->depth == MAX_DEPTH || !may_go_on(survey))
        return false;
    survey->depth++, survey->visits++;
    survey->work -= 8 + (int64_t)strlen(json_text(schema, "$ref", ""));
    bool is_silent = visit(survey, schema);
    is_silent &= walk(survey, reference_target(survey->root, schema), visit);
    for (size_t i = 0; i < COUNT_OF(combiners); i++) {
        json_object *branches = json_member(schema, combiners[i]);
        size_t count = json_count(branches), silent = 0;
        for (size_t j = 0; j < count && may_go_on(survey); j++)
            silent += walk(survey, json_item(branches, j), visit);
        is_silent &= silent == count || (silent && i > 0);
    }
    survey->depth--;
    return is_silent;
}

static bool is_false(const json_object *schema) {
    return json_object_is_type(schema, json_type_boolean) && !json_object_get_boolean(schema);
}

static bool collect_types(Survey *survey, const json_object *schema) {
    json_object *values = json_member(schema, "enum"), *value;
    unsigned types = types_named(schema, NULL);
    if (!types) {
        survey->work -= (int64_t)json_count(values) / 4;
        for (size_t i = 0; i < json_count(values); i++)
            types |= types_of_value(json_item(values, i));
        if (json_object_object_get_ex(schema, "const", &value))
            types |= types_of_value(value);
        types |= json_member(schema, "properties") ? IS_OBJECT : 0;
        types |= json_member(schema, "items") ? IS_ARRAY : 0;
        types |= json_member(schema, "pattern") || json_member(schema, "format") ? IS_STRING : 0;
    }
    survey->found.types |= types | (json_flag(schema, "nullable", false) ? IS_NULL : 0);
    return !types && !is_false(schema);
}

static bool find_property(Survey *survey, const json_object *schema) {
    json_object *properties = json_member(schema, "properties"), *property = NULL;
    if (survey->key) {
        survey->work -= (int64_t)strlen(survey->key) / 16;
        property = json_member(properties, survey->key);
    }
    survey->found.depends |= json_count(json_member(schema, "anyOf")) > 1 ||
                             json_count(json_member(schema, "oneOf")) > 1;
    survey->found.declared |= property != NULL;
    json_object *described = property ? property : json_member(schema, "additionalProperties");
    if (described) {
        bool is_untyped = walk(survey, described, collect_types);
        survey->has_untyped |= is_untyped;
        survey->has_typed |= !is_untyped;
    }
    json_object *patterns = json_typed(schema, "patternProperties", json_type_object);
    if (patterns && !property) { /* any of them may be the one that matches */
        json_object_object_foreach(patterns, pattern, matched) {
            (void)pattern;
            survey->found.types |= walk(survey, matched, collect_types) ? IS_ANYTHING : 0;
        }
    }
    return !described && !properties && !json_member_count(patterns);
}

Parameter types_of_parameter(json_object *parameters, const char *key, int64_t *work) {
    Survey survey = {.root = parameters, .key = key, .work = *work};
    bool is_free_form =
        walk(&survey, parameters, find_property) && types_named(parameters, NULL) & IS_OBJECT;
    /* Where all of them must hold, as under allOf, one that has a type decides. */
    if (is_free_form || (survey.has_untyped && (!survey.has_typed || survey.found.depends)))
        survey.found.types = IS_ANYTHING;
    *work = survey.work;
    return survey.found;
}
