/* `not`, `if`, dependencies and an overlapping `oneOf`, restated by `anyOf` and `allOf`. A negation
 * goes one level down each time, and what it leaves is negated when a branch comes to it. It is
 * exact, or else refused. */
#include <string.h>

#include "base/memory.h"
#include "grammar/compiler.h"
#include "grammar/formats.h"
#include "grammar/types.h"

typedef struct {
    Compiler *compiler;
    Keyword *origin;
} Restating;

/* A schema with that keyword, and a `type` unless it is NULL. It takes the reference to `value`. */
static json_object *schema_of(const Restating *restating, const char *type, const char *keyword,
                              json_object *value) {
    json_object *schema = json_object_new_object();
    store_spend(&restating->compiler->shapes->store, 128);
    json_object_set_userdata(schema, restating->origin, NULL);
    if (type)
        json_put_text(schema, "type", type);
    json_object_object_add(schema, keyword, value);
    return schema;
}

const Keyword *logic_origin(json_object *schema) {
    return json_object_is_type(schema, json_type_object) ? json_object_get_userdata(schema) : NULL;
}

/* Takes the references. The second may be NULL. */
static json_object *list_of(json_object *first, json_object *second) {
    json_object *list = json_object_new_array();
    json_object_array_add(list, first);
    if (second)
        json_object_array_add(list, second);
    return list;
}

static json_object *negated(const Restating *restating, json_object *schema) {
    return schema_of(restating, NULL, "not", json_object_get(schema));
}

static json_object *with_member(const Restating *restating, const char *type, const char *name) {
    return schema_of(restating, type, "required", list_of(json_object_new_string(name), NULL));
}

static json_object *without_member(const Restating *restating, const char *name) {
    return schema_of(restating, NULL, "not", with_member(restating, NULL, name));
}

static bool is_name(json_object *name) {
    return json_object_is_type(name, json_type_string) &&
           strlen(json_object_get_string(name)) == (size_t)json_object_get_string_len(name);
}

json_object *logic_simple_not(json_object *schema, const char *keyword) {
    json_object *inner = json_member(schema, "not"), *value = json_member(inner, keyword);
    bool is_single = json_count(value) == 1 && is_name(json_item(value, 0));
    return json_member_count(inner) == 1 && (strcmp(keyword, "required") != 0 || is_single) ? value
                                                                                            : NULL;
}

static bool has_simple_not(json_object *schema) {
    const char *const *keyword = KEYS("required", "enum", "pattern", "type");
    while (*keyword && !logic_simple_not(schema, *keyword))
        keyword++;
    return *keyword;
}

/* Negation. Each function adds to a list the ways in which a value can fail the schema. */

static bool add_failed_bounds(const Restating *restating, json_object *schema, json_object *ways) {
    static const struct {
        const char *keyword, *type, *opposite;
        int shift; /* of a count */
    } bounds[] = {{"minimum", "number", "exclusiveMaximum", 0},
                  {"maximum", "number", "exclusiveMinimum", 0},
                  {"exclusiveMinimum", "number", "maximum", 0},
                  {"exclusiveMaximum", "number", "minimum", 0},
                  {"minLength", "string", "maxLength", -1},
                  {"maxLength", "string", "minLength", 1},
                  {"minItems", "array", "maxItems", -1},
                  {"maxItems", "array", "minItems", 1},
                  {"minProperties", "object", "maxProperties", -1},
                  {"maxProperties", "object", "minProperties", 1}};
    for (size_t i = 0; i < COUNT_OF(bounds); i++) {
        json_object *bound = json_member(schema, bounds[i].keyword);
        if (bound && !json_is_number(bound))
            return false;
        double count = json_object_get_double(bound) + bounds[i].shift;
        if (bound && (!bounds[i].shift || count >= 0))
            json_object_array_add(ways, schema_of(restating, bounds[i].type, bounds[i].opposite,
                                                  bounds[i].shift ? json_object_new_double(count)
                                                                  : json_object_get(bound)));
    }
    return true;
}

static bool add_failed_members(const Restating *restating, json_object *schema, json_object *ways) {
    json_object *required = json_member(schema, "required");
    json_object *listed = json_typed(schema, "properties", json_type_object);
    for (size_t i = 0; i < json_count(required); i++) {
        if (!is_name(json_item(required, i)))
            return false;
        json_object_array_add(
            ways, without_member(restating, json_object_get_string(json_item(required, i))));
    }
    if (!listed)
        return true;
    json_object_object_foreach(listed, name, member) {
        json_object *way = with_member(restating, "object", name);
        json_object_object_add(json_put_object(way, "properties"), name,
                               negated(restating, member));
        json_object_array_add(ways, way);
    }
    return true;
}

static void add_failed_parts(const Restating *restating, json_object *schema, json_object *ways) {
    json_object *all = json_member(schema, "allOf"), *any = json_member(schema, "anyOf"), *only;
    for (size_t i = 0; i < json_count(all); i++)
        json_object_array_add(ways, negated(restating, json_item(all, i)));
    if (any) {
        json_object *each = json_object_new_array();
        for (size_t i = 0; i < json_count(any); i++)
            json_object_array_add(each, negated(restating, json_item(any, i)));
        json_object_array_add(ways, schema_of(restating, NULL, "allOf", each));
    }
    if (json_member(schema, "not"))
        json_object_array_add(ways, json_object_get(json_member(schema, "not")));
    if (json_object_object_get_ex(schema, "const", &only))
        json_object_array_add(ways, schema_of(restating, NULL, "not",
                                              schema_of(restating, NULL, "enum",
                                                        list_of(json_object_get(only), NULL))));
    for (const char *const *simple = KEYS("enum", "pattern", "type"); *simple; simple++)
        if (json_member(schema, *simple))
            json_object_array_add(
                ways, schema_of(restating, NULL, "not",
                                schema_of(restating, NULL, *simple,
                                          json_object_get(json_member(schema, *simple)))));
}

static bool can_be_negated(json_object *schema) {
    for (const char *const *keyword =
             KEYS("oneOf", "if", "$dynamicRef", "$recursiveRef", "multipleOf", "prefixItems",
                  "contains", "uniqueItems", "patternProperties", "dependencies",
                  "dependentRequired", "dependentSchemas");
         *keyword; keyword++)
        if (json_member(schema, *keyword))
            return false;
    for (const char *const *keyword = KEYS("items", "additionalProperties", "propertyNames",
                                           "unevaluatedItems", "unevaluatedProperties");
         *keyword; keyword++)
        if (json_member(schema, *keyword) && !schema_says_nothing(json_member(schema, *keyword)))
            return false;
    size_t parts = json_member_count(json_member(schema, "properties"));
    for (const char *const *keyword = KEYS("required", "allOf", "anyOf"); *keyword; keyword++)
        parts += json_count(json_member(schema, *keyword));
    return json_object_is_type(schema, json_type_object) && parts <= 2 * (size_t)MAX_MEMBERS &&
           !format_named(json_text(schema, "format", ""), false);
}

/* NULL if it has no negation that we can state. Before draft 2019-09, $ref overrides the keywords
 * beside it, so there may be none. */
static json_object *negation_of(const Restating *restating, json_object *schema) {
    if (json_object_is_type(schema, json_type_boolean))
        return json_object_new_boolean(!json_object_get_boolean(schema));
    AUTO_PUT json_object *ways = json_object_new_array();
    if (!can_be_negated(schema) || !add_failed_members(restating, schema, ways) ||
        !add_failed_bounds(restating, schema, ways))
        return NULL;
    add_failed_parts(restating, schema, ways);
    if (json_member(schema, "$ref")) {
        json_object *target = reference_target(restating->compiler->root, schema);
        return target && !json_count(ways) ? negated(restating, target) : NULL;
    }
    return json_count(ways) ? schema_of(restating, NULL, "anyOf", json_object_get(ways))
                            : json_object_new_boolean(false);
}

/* Keywords. Each function adds its schemas to a list. */

typedef bool Restater(const Restating *restating, json_object *schema, json_object *value,
                      json_object *list);

/* A schema is negated once, so that a recursive one leads to finitely many shapes. */
static bool restate_not(const Restating *restating, json_object *schema, json_object *value,
                        json_object *list) {
    Shapes *shapes = restating->compiler->shapes;
    if (has_simple_not(schema))
        return true;
    void **memo = store_memo(&shapes->store, 'n', &value, sizeof(json_object *));
    if (!*memo && (*memo = negation_of(restating, value)))
        json_object_array_add(shapes->kept, *memo);
    if (*memo)
        json_object_array_add(list, json_object_get(*memo));
    return *memo;
}

static bool restate_if(const Restating *restating, json_object *schema, json_object *value,
                       json_object *list) {
    json_object *then = json_member(schema, "then"), *otherwise = json_member(schema, "else");
    if (!then && !otherwise)
        return true;
    json_object *holds = list_of(json_object_get(value), json_object_get(then));
    json_object *fails = list_of(negated(restating, value), json_object_get(otherwise));
    json_object_array_add(list, schema_of(restating, NULL, "anyOf",
                                          list_of(schema_of(restating, NULL, "allOf", holds),
                                                  schema_of(restating, NULL, "allOf", fails))));
    return true;
}

static bool restate_dependencies(const Restating *restating, json_object *schema,
                                 json_object *value, json_object *list) {
    (void)schema;
    if (!json_object_is_type(value, json_type_object) ||
        json_member_count(value) > MAX_BRANCH_SCHEMAS)
        return false;
    json_object_object_foreach(value, name, needed) {
        json_object *then = json_object_is_type(needed, json_type_array)
                                ? schema_of(restating, NULL, "required", json_object_get(needed))
                                : json_object_get(needed);
        json_object *present = with_member(restating, NULL, name);
        json_object_object_add(present, "allOf", list_of(then, NULL));
        json_object_array_add(list, schema_of(restating, NULL, "anyOf",
                                              list_of(without_member(restating, name), present)));
    }
    return true;
}

static bool restate_one_of(const Restating *restating, json_object *schema, json_object *value,
                           json_object *list) {
    (void)schema;
    if (json_count(value) > MAX_ALTERNATIVES)
        return false;
    json_object *ways = json_object_new_array();
    for (size_t i = 0; i < json_count(value); i++) {
        json_object *parts = list_of(json_object_get(json_item(value, i)), NULL);
        for (size_t j = 0; j < json_count(value); j++)
            if (j != i)
                json_object_array_add(parts, negated(restating, json_item(value, j)));
        json_object_array_add(ways, schema_of(restating, NULL, "allOf", parts));
    }
    json_object_array_add(list, schema_of(restating, NULL, "anyOf", ways));
    return true;
}

static const struct {
    const char *keyword;
    Restater *restate;
} restaters[] = {{"not", restate_not},
                 {"if", restate_if},
                 {"dependencies", restate_dependencies},
                 {"dependentRequired", restate_dependencies},
                 {"dependentSchemas", restate_dependencies},
                 {"oneOf", restate_one_of}};

bool logic_restate(Compiler *compiler, json_object *schema, bool one_of, json_object **list) {
    Store *store = &compiler->shapes->store;
    size_t first = 0, count = COUNT_OF(restaters) - !one_of;
    while (first < count && !json_member(schema, restaters[first].keyword))
        first++;
    *list = NULL;
    if (first == count)
        return true;
    void **memo = store_memo(store, one_of ? 'L' : 'l', &schema, sizeof(json_object *));
    AUTO_PUT json_object *made = *memo ? NULL : json_object_new_array();
    for (size_t i = first; made && i < count; i++) {
        json_object *value = json_member(schema, restaters[i].keyword);
        const Keyword *origin = logic_origin(schema) ?: &(Keyword){schema, restaters[i].keyword};
        Restating restating = {compiler, store_copy(store, origin, sizeof *origin)};
        if (value && !restaters[i].restate(&restating, schema, value, made))
            return compiler_refuse(compiler, schema, restaters[i].keyword, "can't be enforced");
    }
    if (made)
        json_object_array_add(compiler->shapes->kept, *memo = json_object_get(made));
    *list = json_count(*memo) ? *memo : NULL;
    return true;
}
