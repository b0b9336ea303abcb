#include "grammar/arguments.h"

#include <string.h>

#include "base/memory.h"
#include "grammar/pattern.h"
#include "grammar/types.h"

enum { MAX_NAME_BYTES = 256 };

bool arguments_can_name(const char *name) {
    for (const char *at = name; *at; at++)
        if ((unsigned char)*at < ' ' || strchr("<>\\", *at))
            return false;
    return *name && strlen(name) <= MAX_NAME_BYTES;
}

/* The types of which the shape admits every value. */
static unsigned types_taken_whole(const Shape *shape) {
    unsigned types = 0, booleans = 0;
    for (uint32_t i = 0; i < shape->literals.count; i++) {
        json_object *value = shape->literals.items[i].json;
        types |= value ? 0 : IS_NULL;
        if (json_object_is_type(value, json_type_boolean))
            booleans |= 1u << json_object_get_boolean(value);
    }
    for (const Form *form = shape->forms; form; form = form->next)
        if (form->kind == FORM_NUMBER && !form->range.bounded)
            types |= form->range.integer ? IS_INTEGER : IS_NUMBER;
    return types | (booleans == 3 ? IS_BOOLEAN : 0);
}

/* The raw strings that come back whole. No line may look like the value's end, and the text must
 * not look like a value of the `mistakable` types. */
static const Dfa *safe_strings(Store *store, unsigned mistakable) {
    static const struct {
        unsigned types;
        const char *pattern;
    } disguises[] = {{IS_NUMBER, "^[ \t\r\n]*-?(0|[1-9]\\d*)(\\.\\d+)?([eE][-+]?\\d+)?[ \t\r\n]*$"},
                     {IS_BOOLEAN, "^[ \t\r\n]*([tT][rR][uU]|[fF][aA][lL][sS])[eE][ \t\r\n]*$"},
                     {IS_NULL, "^[ \t\r\n]*[nN]([uU][lL][lL]|[oO][nN][eE])[ \t\r\n]*$"},
                     {IS_OBJECT, "^[ \t\r\n]*\\{[^]*\\}[ \t\r\n]*$"},
                     {IS_ARRAY, "^[ \t\r\n]*\\[[^]*\\][ \t\r\n]*$"}};
    const Dfa *safe = dfa_without(
        store, &dfa_anything, pattern_builtin(store, "(^|\n)<(/parameter>|/function>|parameter=)"));
    for (size_t i = 0; i < COUNT_OF(disguises); i++)
        if (mistakable & disguises[i].types)
            safe = dfa_without(store, safe, pattern_builtin(store, disguises[i].pattern));
    return safe;
}

static const StringRule *raw_rule(Store *store, const StringRule *quoted, const Dfa *safe,
                                  uint32_t most) {
    const StringRule *rule = spelling_rule(store, dfa_both(store, quoted->dfa, safe), quoted->least,
                                           MIN(quoted->most, most), true);
    return rule && spelling_is_possible(rule) ? rule : NULL;
}

/* The parser keeps a string that the schema lists, whatever it looks like. Qwen3.5's template
 * writes Python's True, False and None; later ones write JSON's. */
static void add_raw_literal(Store *store, Buffer *words, const Word *literal, const Dfa *safe) {
    json_object *value = literal->json;
    Buffer text = {0};
    if (json_object_is_type(value, json_type_string)) {
        buffer_add(&text, json_object_get_string(value), (size_t)json_object_get_string_len(value));
        if (safe && dfa_matches(safe, text.data, text.length))
            words_add(store, words, &text, *literal);
        buffer_free(&text);
        return;
    }
    buffer_add(&text, literal->text, literal->length);
    words_add(store, words, &text, *literal);
    if (types_of_value(value) & (IS_NULL | IS_BOOLEAN)) {
        buffer_add_text(&text, !value ? "None" : json_object_get_boolean(value) ? "True" : "False");
        words_add(store, words, &text, *literal);
    }
}

static Shape *raw_shape(Compiler *compiler, const Shape *shape, const char *key) {
    static const unsigned types_of_form[] = {
        [FORM_NUMBER] = IS_NUMBER, [FORM_ARRAY] = IS_ARRAY, [FORM_OBJECT] = IS_OBJECT};
    Store *store = &compiler->shapes->store;
    unsigned parsed = types_of_parameter(compiler->root, key, &store->work).types;
    const Dfa *safe = safe_strings(store, parsed & ~types_taken_whole(shape));
    const Dfa *unambiguous = safe_strings(store, 0);
    Shape *raw = shape_new(compiler->shapes);
    raw->schemas = shape->schemas;
    raw->schema_count = shape->schema_count;
    Buffer words = {0};
    for (uint32_t i = 0; i < shape->literals.count && store_spend(store, 1); i++) {
        json_object *value = shape->literals.items[i].json;
        unsigned type = types_of_value(value);
        if (type == IS_NUMBER && range_holds(&(NumberRange){.integer = true}, value))
            type = IS_INTEGER;
        if ((type & (parsed | IS_STRING)) == type)
            add_raw_literal(store, &words, &shape->literals.items[i], unambiguous);
    }
    raw->literals = words_finish(store, &words);
    for (const Form *form = shape->forms; form; form = form->next) {
        Form copy = *form;
        unsigned type = types_of_form[form->kind];
        if (form->kind == FORM_NUMBER && form->range.integer)
            type = IS_INTEGER;
        if (form->kind == FORM_STRING
                ? (copy.string = raw_rule(store, form->string, safe, UNLIMITED)) != NULL
                : (type & parsed) == type)
            shape_add_form(compiler->shapes, raw, &copy);
    }
    return raw;
}

/* False if a required member can't be written. */
static bool make_xml(Compiler *compiler, Form *form) {
    Store *store = &compiler->shapes->store;
    Buffer words = {0}, text = {0};
    bool possible = true;
    for (uint32_t i = 0; i < form->members.count && store_spend(store, 1); i++) {
        Word member = form->members.items[i];
        if (!arguments_can_name(member.name)) {
            possible &= !member.required;
            continue;
        }
        member.value = raw_shape(compiler, member.value, member.name);
        buffer_printf(&text, "<parameter=%s>\n", member.name);
        words_add(store, &words, &text, member);
    }
    form->members = words_finish(store, &words);
    form->xml = true;
    if (form->other_keys) {
        const Dfa *names = pattern_builtin(store, "^[^<>\\\\\\0-\\x1f]+$");
        form->other_keys = raw_rule(store, form->other_keys, names, MAX_NAME_BYTES / 4);
        form->others = raw_shape(compiler, form->others, NULL);
    }
    return possible;
}

Shape *arguments_shape(Compiler *compiler, const Shape *parameters, bool xml) {
    Shape *shape = shape_new(compiler->shapes);
    shape->schemas = parameters->schemas;
    shape->schema_count = parameters->schema_count;
    int objects = 0;
    for (const Form *form = parameters->forms; form; form = form->next)
        objects += form->kind == FORM_OBJECT;
    for (const Form *form = parameters->forms; form; form = form->next) {
        if (form->kind != FORM_OBJECT)
            continue;
        Form copy = *form;
        /* Empty `properties` mean no arguments. And the parser would give a key that another
         * branch lists that branch's type. */
        if (form->lists_members || (xml && objects > 1))
            copy.other_keys = NULL;
        if (!xml || make_xml(compiler, &copy))
            shape_add_form(compiler->shapes, shape, &copy);
    }
    return store_spend(&compiler->shapes->store, 0) || compiler_too_complex(compiler) ? shape
                                                                                      : NULL;
}
