/* One branch of a schema, whose keywords must all hold, into literals and forms. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "grammar/compiler.h"
#include "grammar/formats.h"
#include "grammar/types.h"

bool branch_has(const Branch *branch, const char *keyword) {
    for (size_t i = 0; i < branch->count; i++)
        if (json_member(branch->schemas[i], keyword))
            return true;
    return false;
}

/* Any keyword that is neither here nor read below is an annotation. A lenient compiler has no
 * negations, since what it takes out of a schema would make the negation narrower. */
static bool refuse_unenforced(const Branch *branch, unsigned types) {
    static const struct {
        const char *keyword;
        unsigned types; /* that it constrains */
        bool is_restated;
    } unenforced[] = {{"not", IS_ANYTHING, true},
                      {"if", IS_ANYTHING, true},
                      {"$dynamicRef", IS_ANYTHING, false},
                      {"$recursiveRef", IS_ANYTHING, false},
                      {"contains", IS_ARRAY, false},
                      {"unevaluatedItems", IS_ARRAY, false},
                      {"dependencies", IS_OBJECT, true},
                      {"dependentRequired", IS_OBJECT, true},
                      {"dependentSchemas", IS_OBJECT, true},
                      {"unevaluatedProperties", IS_OBJECT, false}};
    for (size_t i = 0; i < branch->count; i++)
        for (size_t j = 0; j < COUNT_OF(unenforced); j++)
            if (types & unenforced[j].types &&
                (branch->compiler->is_lenient || !unenforced[j].is_restated) &&
                json_member(branch->schemas[i], unenforced[j].keyword))
                return compiler_refuse(branch->compiler, branch->schemas[i], unenforced[j].keyword,
                                       "can't be enforced");
    return true;
}

/* Other types pass `required` and `pattern`, and so fail their negations. */
static bool narrow_by_not(const Branch *branch, json_object *schema, unsigned *types) {
    bool has_unknown = false;
    if (logic_simple_not(schema, "type"))
        *types &= ~types_named(json_member(schema, "not"), &has_unknown);
    *types &= logic_simple_not(schema, "required")  ? IS_OBJECT
              : logic_simple_not(schema, "pattern") ? IS_STRING
                                                    : IS_ANYTHING;
    return !has_unknown ||
           compiler_refuse(branch->compiler, schema, "not", "names no type of JSON");
}

/* Values can be taken out of a list or of strings, but not of numbers, arrays or objects. */
static bool refuse_gaps(const Branch *branch, unsigned types, bool is_listed) {
    for (size_t i = 0; i < branch->count; i++) {
        json_object *schema = branch->schemas[i], *list = logic_simple_not(schema, "enum");
        bool has_gap = (list && !json_object_is_type(list, json_type_array)) ||
                       (logic_simple_not(schema, "type") && (types & IS_NUMBER) == IS_FRACTION);
        for (size_t j = 0; !is_listed && j < json_count(list); j++)
            has_gap |= (types_of_value(json_item(list, j)) & types &
                        ~(IS_STRING | IS_BOOLEAN | IS_NULL)) != 0;
        store_spend(store_of(branch), json_count(list));
        if (has_gap)
            return compiler_refuse(branch->compiler, schema, "not", "can't be enforced");
    }
    return true;
}

static bool read_types(const Branch *branch, unsigned *types) {
    *types = IS_ANYTHING;
    for (size_t i = 0; i < branch->count; i++) {
        json_object *schema = branch->schemas[i], *type = json_member(schema, "type");
        store_spend(store_of(branch), 16 + json_count(type));
        bool has_unknown = false;
        unsigned named = type ? types_named(schema, &has_unknown) : IS_ANYTHING;
        if (!named || has_unknown)
            return compiler_refuse(branch->compiler, schema, "type", "names no type of JSON");
        *types &= schema_says_nothing(json_member(schema, "not")) ? 0 : named;
    }
    /* A schema that describes members or items is meant for nothing else. */
    unsigned meant = (branch_has(branch, "properties") ? IS_OBJECT : 0) |
                     (branch_has(branch, "items") ? IS_ARRAY : 0);
    if (meant && *types == IS_ANYTHING && !branch->shape->one_of && !branch_has(branch, "enum"))
        *types = meant;
    bool ok = true;
    for (size_t i = 0; ok && !branch->compiler->is_lenient && i < branch->count; i++)
        ok = narrow_by_not(branch, branch->schemas[i], types);
    return ok;
}

bool branch_read_counts(const Branch *branch, const char *minimum, const char *maximum,
                        uint32_t *least, uint32_t *most) {
    *least = 0;
    *most = UNLIMITED;
    for (int upper = 0; upper < 2; upper++) {
        const char *keyword = upper ? maximum : minimum;
        for (size_t i = 0; i < branch->count; i++) {
            json_object *schema = branch->schemas[i];
            double count = json_number(schema, keyword, -1);
            if (!json_member(schema, keyword))
                continue;
            if (!(count >= 0) || count != floor(count))
                return compiler_refuse(branch->compiler, schema, keyword, "must be a count");
            if (upper)
                *most = (uint32_t)MIN(count, *most);
            else
                *least = (uint32_t)MAX(*least, MIN(count, INT32_MAX));
        }
    }
    return true;
}

static json_object *first_with(const Branch *branch, const char *keyword) {
    for (size_t i = 0; i < branch->count; i++)
        if (json_object_object_get_ex(branch->schemas[i], keyword, NULL))
            return branch->schemas[i];
    return NULL;
}

bool branch_refuse(const Branch *branch, const char *keyword, const char *reason) {
    return compiler_refuse(branch->compiler, first_with(branch, keyword), keyword, reason);
}

bool branch_add_form(const Branch *branch, Shape *into, Form *form) {
    size_t count = 0;
    for (const Form *other = into->forms; other; other = other->next)
        count++;
    if (count == MAX_ALTERNATIVES)
        return compiler_refuse(branch->compiler, branch->choice.schema, branch->choice.name,
                               "leads to too many alternatives");
    form->branch = branch->number;
    form->syntax = branch->compiler->gemma ? SYNTAX_GEMMA : SYNTAX_JSON;
    shape_add_form(branch->compiler->shapes, into, form);
    return true;
}

/* Numbers and strings */

static bool add_number(const Branch *branch, Shape *into, bool integer) {
    static const char *const bounds[] = {"minimum", "maximum", "exclusiveMinimum",
                                         "exclusiveMaximum"};
    Form form = {FORM_NUMBER, .range = range_of_all(integer)};
    for (size_t i = 0; i < branch->count; i++) {
        json_object *schema = branch->schemas[i], *step = json_member(schema, "multipleOf");
        for (size_t j = 0; j < COUNT_OF(bounds); j++) {
            json_object *bound = json_member(schema, bounds[j]);
            /* In draft 4 the exclusive ones are flags on the others. */
            if (!bound || (j >= 2 && json_object_is_type(bound, json_type_boolean)))
                continue;
            if (!json_is_number(bound) || isnan(json_object_get_double(bound)))
                return compiler_refuse(branch->compiler, schema, bounds[j], "must be a number");
            store_spend(store_of(branch), 32);
            range_limit(&form.range, bound, j % 2,
                        j >= 2 || json_flag(schema, bounds[j + 2], false));
        }
        if (step && !(json_is_number(step) && range_limit_to_multiples(&form.range, step)))
            return compiler_refuse(branch->compiler, schema, "multipleOf",
                                   "must be from 1e-18 to 1e18, with at most 18 decimals");
    }
    return range_is_empty(&form.range) || branch_add_form(branch, into, &form);
}

const StringRule *rule_narrowed(Store *store, const StringRule *rule, const char *pattern,
                                uint32_t longest) {
    return spelling_rule(store, dfa_both(store, rule->dfa, pattern_builtin(store, pattern)),
                         rule->least, longest ? MIN(rule->most, longest) : rule->most);
}

/* The values of an enum are the schema's own, so they need only be plausible. */
static bool narrow_to_format(const Branch *branch, json_object *schema, bool is_enum, Form *form) {
    const StringFormat *format =
        format_named(json_text(schema, "format", ""), json_member(schema, "pattern"));
    if (!format)
        return true;
    Store *store = store_of(branch);
    const StringRule *given = form->string;
    form->plausible = rule_narrowed(store, form->plausible,
                                    format->plausible ? format->plausible : format->written, 0);
    form->string =
        is_enum ? form->plausible : rule_narrowed(store, given, format->written, format->longest);
    if (form->string && format->local && !spelling_is_possible(form->string))
        form->string = rule_narrowed(store, given, format->local, 0);
    return (form->string && form->plausible) ||
           compiler_refuse(branch->compiler, schema, "format",
                           "can't be enforced: with the rest of the schema it is too complex");
}

const Pattern *branch_pattern(const Branch *branch, Keyword source, const char *text, size_t length,
                              PatternUse use) {
    const char *fault = "it is no string";
    const Pattern *pattern =
        text ? pattern_compile(store_of(branch), text, length, use, &fault) : NULL;
    char reason[128];
    snprintf(reason, sizeof reason, "can't be enforced: %s", fault);
    if (!pattern)
        compiler_refuse(branch->compiler, source.schema, source.name, reason);
    return pattern;
}

static const Pattern *pattern_in(const Branch *branch, Keyword source, json_object *pattern,
                                 PatternUse use) {
    bool is_string = json_object_is_type(pattern, json_type_string);
    return branch_pattern(branch, source, is_string ? json_object_get_string(pattern) : NULL,
                          (size_t)json_object_get_string_len(pattern), use);
}

/* Takes out the strings that the schema's simple `not` has. */
static bool narrow_strings_by_not(const Branch *branch, json_object *schema, const Dfa **dfa) {
    Store *store = store_of(branch);
    json_object *pattern = logic_simple_not(schema, "pattern");
    json_object *list = logic_simple_not(schema, "enum");
    if (pattern) {
        const Pattern *found = pattern_in(branch, (Keyword){schema, "not"}, pattern, FOUND_BY_ANY);
        return found && (*dfa = dfa_without(store, *dfa, found->dfa), true);
    }
    if (!list)
        return true;
    Words names = {store_new(store, json_count(list), sizeof(Word)), 0};
    for (size_t i = 0; i < json_count(list); i++) {
        json_object *value = json_item(list, i);
        if (!json_object_is_type(value, json_type_string))
            continue;
        const char *name = names.items[names.count++].name = json_object_get_string(value);
        if (names.count > MAX_MEMBERS || strlen(name) != (size_t)json_object_get_string_len(value))
            return compiler_refuse(branch->compiler, schema, "not", "can't be enforced");
    }
    *dfa = dfa_without(store, *dfa, dfa_of_names(store, &names));
    return true;
}

static bool add_string(const Branch *branch, Shape *into) {
    Store *store = store_of(branch);
    const Dfa *dfa = &dfa_anything;
    uint32_t least, most;
    if (!branch_read_counts(branch, "minLength", "maxLength", &least, &most))
        return false;
    for (size_t i = 0; i < branch->count; i++) {
        json_object *schema = branch->schemas[i], *pattern = json_member(schema, "pattern");
        if (!narrow_strings_by_not(branch, schema, &dfa))
            return false;
        if (!pattern)
            continue;
        const Pattern *own =
            pattern_in(branch, (Keyword){schema, "pattern"}, pattern, FOUND_BY_ALL);
        if (!own)
            return false;
        if (!(dfa = dfa_both(store, dfa, own->dfa)))
            return compiler_refuse(branch->compiler, schema, "pattern",
                                   "can't be enforced: it is too complex");
        least = MAX(least, own->least);
        most = MIN(most, own->most);
    }
    Form form = {FORM_STRING, .string = spelling_rule(store, dfa, least, most)};
    if (!form.string)
        return branch_has(branch, "minLength")
                   ? branch_refuse(branch, "minLength", "is too large to enforce")
                   : compiler_too_complex(branch->compiler);
    form.plausible = form.string;
    for (size_t i = 0; i < branch->count; i++)
        if (!narrow_to_format(branch, branch->schemas[i], into != branch->shape, &form))
            return false;
    return !spelling_is_possible(form.string) || branch_add_form(branch, into, &form);
}

/* Arrays */

/* Before draft 2020-12, a list in `items` is the prefix, and `additionalItems` has the rest. */
static json_object *prefix_of(json_object *schema) {
    json_object *items = json_typed(schema, "items", json_type_array);
    return items ? items : json_member(schema, "prefixItems");
}

static Shape *item_shape(const Branch *branch, size_t index) {
    json_object *parts[MAX_BRANCH_SCHEMAS];
    size_t count = 0;
    store_spend(store_of(branch), 2 * branch->count);
    for (size_t i = 0; i < branch->count; i++) {
        json_object *schema = branch->schemas[i], *prefix = prefix_of(schema);
        bool old = json_typed(schema, "items", json_type_array);
        parts[count] = index < json_count(prefix)
                           ? json_item(prefix, index)
                           : json_member(schema, old ? "additionalItems" : "items");
        count += parts[count] != NULL;
    }
    return compiler_shape(branch->compiler, parts, count);
}

/* 1 and 1.0 are equal, and so are arrays and objects whatever their blanks. */
static bool has_one_spelling(json_object *value) {
    return json_object_is_type(value, json_type_double)
               ? json_object_get_double(value) != floor(json_object_get_double(value))
               : !(types_of_value(value) & (IS_ARRAY | IS_OBJECT));
}

/* Leaves each value one spelling. *enough says whether it surely has `count` of them. */
static bool make_canonical(Store *store, Shape *items, uint32_t count, bool *enough) {
    const Word *literals = items->literals.items;
    uint32_t different = 0;
    for (uint32_t i = 0; i < items->literals.count; i++) {
        if (!has_one_spelling(literals[i].json))
            return false;
        different += !i || !same_value(store, literals[i - 1].json, literals[i].json);
    }
    *enough = different >= count;
    for (Form **link = &items->forms, *form; (form = *link);) {
        if (form->kind == FORM_NUMBER && form->range.integer)
            *enough |= range_has_at_least(&form->range, count);
        else if (form->kind == FORM_STRING &&
                 (form->string = spelling_canonical(store, form->string)))
            *enough |= spelling_has_at_least(form->string, count);
        else
            return false;
        if (form->kind == FORM_STRING && !spelling_is_possible(form->string))
            *link = form->next;
        else
            link = &form->next;
    }
    return true;
}

/* The items get a shape of their own. Where the schema leaves them free, they are scalars. */
static bool make_distinct(const Branch *branch, json_object *schema, Form *form) {
    Compiler *compiler = branch->compiler;
    const char *reason = "can be enforced only on items that are strings, integers, booleans or "
                         "of an enum, and not in a tuple";
    if (compiler->in_distinct || form->prefix_count)
        return compiler_refuse(compiler, schema, "uniqueItems", reason);
    const Shape *given = form->others;
    if (!given->schema_count ||
        (given->schema_count == 1 && schema_says_nothing(given->schemas[0])))
        given = compiler_shape(
            compiler, (json_object *[]){json_item(compiler->shapes->kept, SCHEMA_SCALAR)}, 1);
    Shape *items = form->others = shape_new(compiler->shapes);
    items->schemas = given->schemas;
    items->schema_count = given->schema_count;
    compiler->in_distinct = true;
    bool ok = compiler_expand_now(compiler, items), enough;
    compiler->in_distinct = false;
    if (!ok)
        return false;
    if (!make_canonical(store_of(branch), items, form->least, &enough))
        return compiler_refuse(compiler, schema, "uniqueItems", reason);
    form->distinct = true;
    return enough || form->least < 2 ||
           compiler_refuse(compiler, schema, "uniqueItems",
                           "can't be enforced: there may be too few values for 'minItems'");
}

static bool add_array(const Branch *branch, Shape *into) {
    Form form = {.kind = FORM_ARRAY};
    if (!branch_read_counts(branch, "minItems", "maxItems", &form.least, &form.most))
        return false;
    json_object *unique = NULL;
    for (size_t i = 0; i < branch->count; i++) {
        json_object *schema = branch->schemas[i];
        unique = json_flag(schema, "uniqueItems", false) && form.most > 1 ? schema : unique;
        form.prefix_count = MAX(form.prefix_count, (uint32_t)json_count(prefix_of(schema)));
    }
    form.prefix = store_new(store_of(branch), form.prefix_count, sizeof(Shape *));
    for (uint32_t i = 0; i < form.prefix_count; i++) {
        if (!store_spend(store_of(branch), 1))
            return compiler_too_complex(branch->compiler);
        form.prefix[i] = item_shape(branch, i);
    }
    form.others = item_shape(branch, form.prefix_count);
    return form.least > form.most || ((!unique || make_distinct(branch, unique, &form)) &&
                                      branch_add_form(branch, into, &form));
}

/* enum and const */

/* A value, with or without the blanks that chat templates put after commas and colons. False if it
 * nests too deeply, or has a number that JSON can't hold. */
static bool write_literal(const Branch *branch, Buffer *out, json_object *value, bool spaced,
                          int depth) {
    bool ok = depth <= MAX_LITERAL_NESTING;
    const char *comma = "";
    if (json_object_is_type(value, json_type_array)) {
        buffer_add_byte(out, '[');
        for (size_t i = 0; i < json_count(value); i++, comma = spaced ? ", " : ",") {
            buffer_add_text(out, comma);
            ok &= write_literal(branch, out, json_item(value, i), spaced, depth + 1);
        }
        buffer_add_byte(out, ']');
    } else if (json_object_is_type(value, json_type_object)) {
        buffer_add_byte(out, '{');
        json_object_object_foreach(value, name, member) {
            buffer_add_text(out, comma);
            branch_write_key(branch, out, name);
            buffer_add_text(out, spaced ? " " : "");
            ok &= write_literal(branch, out, member, spaced, depth + 1);
            comma = spaced ? ", " : ",";
        }
        buffer_add_byte(out, '}');
    } else if (json_object_is_type(value, json_type_string)) {
        branch_write_string(branch, out, value);
    } else {
        buffer_add_text(out, json_object_to_json_string(value));
        ok &= isfinite(json_object_get_double(value));
    }
    return ok;
}

static bool is_ruled_out(const Branch *branch, json_object *value) {
    for (size_t i = 0; i < branch->count; i++) {
        json_object *list = logic_simple_not(branch->schemas[i], "enum");
        for (size_t j = 0; j < json_count(list); j++)
            if (same_value(store_of(branch), value, json_item(list, j)))
                return true;
    }
    return false;
}

static bool add_literal(Branch *branch, json_object *value) {
    if (is_ruled_out(branch, value))
        return true;
    bool ok = true;
    int spellings = types_of_value(value) & (IS_ARRAY | IS_OBJECT) ? 2 : 1;
    for (int spaced = 0; spaced < spellings; spaced++) {
        Buffer text = {0};
        ok &= write_literal(branch, &text, value, spaced, 0);
        words_add(store_of(branch), &branch->literals, &text,
                  (Word){.rank = branch->number, .json = value});
    }
    return ok;
}

static bool is_listed_by_all(const Branch *branch, json_object *value, const json_object *source) {
    for (size_t i = 0; i < branch->count; i++) {
        json_object *list = json_member(branch->schemas[i], "enum"), *only;
        bool found = !list || list == source;
        store_spend(store_of(branch), 2);
        for (size_t j = 0; !found && j < json_count(list); j++)
            found = same_value(store_of(branch), value, json_item(list, j));
        if (!found || (json_object_object_get_ex(branch->schemas[i], "const", &only) &&
                       !same_value(store_of(branch), value, only)))
            return false;
    }
    return true;
}

static bool constrains_contents(const Branch *branch, unsigned type) {
    const char *const *keyword =
        type == IS_ARRAY ? KEYS("items", "prefixItems", "minItems", "maxItems", "uniqueItems")
                         : KEYS("properties", "required", "additionalProperties", "propertyNames",
                                "patternProperties", "minProperties", "maxProperties", "not");
    while (*keyword && !branch_has(branch, *keyword))
        keyword++;
    return *keyword;
}

/* Adds the values of `enum` or `const` that fit the rest: `types`, and the forms of `scalars`. */
static bool add_listed(Branch *branch, const char *keyword, unsigned types, const Shape *scalars) {
    json_object *source = json_member(first_with(branch, keyword), keyword);
    bool single = strcmp(keyword, "const") == 0;
    if (!single && !json_object_is_type(source, json_type_array))
        return branch_refuse(branch, keyword, "must be a list");
    for (size_t i = 0; i < (single ? 1 : json_count(source)); i++) {
        json_object *value = single ? source : json_item(source, i);
        unsigned type = types_of_value(value);
        if (!store_spend(store_of(branch), 4 + (size_t)json_object_get_string_len(value) / 4))
            return compiler_too_complex(branch->compiler);
        bool fits =
            type & (IS_NUMBER | IS_STRING) ? shape_forms_admit(scalars, value) : type & types;
        if (!fits || !is_listed_by_all(branch, value, source))
            continue;
        if (type & (IS_ARRAY | IS_OBJECT) && constrains_contents(branch, type))
            return branch_refuse(branch, keyword,
                                 "can't be enforced beside keywords about its contents");
        if (!add_literal(branch, value))
            return branch_refuse(branch, keyword, "has a value that is too deep or too large");
    }
    return true;
}

static bool add_scalars(const Branch *branch, unsigned types, Shape *into) {
    return (!(types & IS_NUMBER) || add_number(branch, into, !(types & IS_FRACTION))) &&
           (!(types & IS_STRING) || add_string(branch, into));
}

bool branch_add_types(Branch *branch, unsigned types) {
    if (!add_scalars(branch, types, branch->shape))
        return false;
    if (types & IS_NULL)
        add_literal(branch, NULL);
    for (FixedSchema value = SCHEMA_FALSE; types & IS_BOOLEAN && value <= SCHEMA_TRUE; value++)
        add_literal(branch, json_item(branch->compiler->shapes->kept, value));
    return (!(types & IS_ARRAY) || add_array(branch, branch->shape)) &&
           (!(types & IS_OBJECT) || branch_add_object(branch, branch->shape));
}

bool branch_add_to_shape(Branch *branch) {
    unsigned types;
    branch->number++;
    if (!read_types(branch, &types) || !refuse_unenforced(branch, types))
        return false;
    const char *listing = first_with(branch, "const")  ? "const"
                          : branch_has(branch, "enum") ? "enum"
                                                       : NULL;
    if (!refuse_gaps(branch, types, listing))
        return false;
    Shape scalars = {0};
    return listing ? add_scalars(branch, types, &scalars) &&
                         add_listed(branch, listing, types, &scalars)
                   : branch_add_types(branch, types);
}
