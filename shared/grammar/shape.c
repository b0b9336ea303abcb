#include "grammar/shape.h"

#include <string.h>

#include "base/memory.h"

void shapes_init(Shapes *shapes, int64_t work) {
    *shapes =
        (Shapes){.store = {.work = work},
                 .kept = json_tokener_parse("[false, true, {'type': 'string'}, {'properties': {}}, "
                                            "{'type': ['string', 'integer', 'boolean', 'null']}]"),
                 .spare_work = 2 * (int64_t)COMPILE_WORK};
}

void shapes_free(Shapes *shapes) {
    store_free(&shapes->store);
    json_object_put(shapes->kept);
}

Shape *shape_new(Shapes *shapes) {
    Shape *shape = store_new(&shapes->store, 1, sizeof *shape);
    shape->height = NEVER;
    shapes_list(shapes, shape);
    return shape;
}

void shapes_list(Shapes *shapes, Shape *shape) {
    if (shape->is_listed)
        return;
    shape->is_listed = true;
    shape->next = NULL;
    *(shapes->last ? &shapes->last->next : &shapes->first) = shape;
    shapes->last = shape;
}

void shapes_unlist_after(Shapes *shapes, Shape *last) {
    for (Shape *shape = last->next; shape; shape = shape->next)
        shape->is_listed = false;
    last->next = NULL;
    shapes->last = last;
}

Form *shape_add_form(Shapes *shapes, Shape *shape, const Form *form) {
    Form **end = &shape->forms;
    while (*end)
        end = &(*end)->next;
    *end = store_copy(&shapes->store, form, sizeof *form);
    (*end)->next = NULL;
    return *end;
}

bool shape_forms_admit(const Shape *shape, json_object *value) {
    for (const Form *form = shape->forms; form; form = form->next) {
        if (form->kind == FORM_NUMBER && json_is_number(value) && range_holds(&form->range, value))
            return true;
        if (form->kind == FORM_STRING && json_object_is_type(value, json_type_string) &&
            spelling_admits(form->plausible, json_object_get_string(value),
                            (size_t)json_object_get_string_len(value)))
            return true;
    }
    return false;
}

bool same_value(Store *store, json_object *a, json_object *b) {
    store_spend(store, 1 + (size_t)json_object_get_string_len(a) / 64);
    json_type type = json_object_get_type(a);
    if (type != json_object_get_type(b))
        return json_is_number(a) && json_is_number(b) &&
               json_object_get_double(a) == json_object_get_double(b);
    if (type == json_type_array) {
        bool same = json_count(a) == json_count(b);
        for (size_t i = 0; same && i < json_count(a); i++)
            same = same_value(store, json_item(a, i), json_item(b, i));
        return same;
    }
    if (type != json_type_object)
        return json_object_equal(a, b);
    json_object_object_foreach(a, key, member) {
        json_object *other;
        store_spend(store, strlen(key) / 16);
        if (!json_object_object_get_ex(b, key, &other) || !same_value(store, member, other))
            return false;
    }
    return json_object_object_length(a) == json_object_object_length(b);
}

/* Heights */

static uint32_t array_height(const Form *form) {
    uint32_t inner = form->least > form->prefix_count ? form->others->height : 0;
    for (uint32_t i = 0; i < MIN(form->least, form->prefix_count); i++)
        inner = MAX(inner, form->prefix[i]->height);
    return inner + 1;
}

bool form_can_fill(const Form *form, uint32_t count, uint32_t rank, uint32_t height) {
    for (uint32_t i = 0; count < form->least && i < form->unlisted_count; i++)
        if (form->unlisted[i].suffices && form->unlisted[i].value->height <= height)
            return true;
    for (uint32_t i = 0; count < form->least && i < form->members.count; i++)
        count +=
            form->members.items[i].rank >= rank && form->members.items[i].value->height <= height;
    return count >= form->least;
}

static uint32_t object_height(Store *store, const Form *form) {
    uint32_t inner = 0;
    for (uint32_t i = 0; i < form->members.count; i++) {
        const Word *member = &form->members.items[i];
        inner = member->required ? MAX(inner, member->value->height) : inner;
    }
    while (inner < NEVER && !form_can_fill(form, 0, 0, inner)) {
        store_spend(store, form->members.count / 4);
        inner++;
    }
    return inner + 1;
}

static uint32_t form_height(Store *store, const Form *form) {
    if (form->kind < FORM_ARRAY)
        return 0;
    bool array = form->kind == FORM_ARRAY;
    store_spend(store, (array ? form->prefix_count : form->members.count) / 4);
    return MIN(NEVER, array ? array_height(form) : object_height(store, form));
}

/* Each pass settles the shapes of one more height, so there are at most NEVER and a last. */
void shapes_measure(Shapes *shapes) {
    for (bool changed = true; changed && store_spend(&shapes->store, 1);) {
        changed = false;
        for (Shape *shape = shapes->first; shape; shape = shape->next) {
            uint32_t height = shape->literals.count ? 0 : NEVER;
            for (Form *form = shape->forms; form; form = form->next) {
                form->height = form_height(&shapes->store, form);
                height = MIN(height, form->height);
            }
            changed |= height < shape->height;
            shape->height = height;
        }
    }
}

const Shape *shape_culprit(const Shape *shape) {
    for (int depth = 0; depth < MAX_NESTING; depth++) {
        const Form *form = shape->forms;
        const Shape *inner = NULL;
        for (uint32_t i = 0; form && form->kind == FORM_OBJECT && i < form->members.count; i++) {
            const Word *member = &form->members.items[i];
            if (member->required && member->value->height == NEVER && member->value->schema_count)
                inner = member->value;
        }
        if (!inner)
            break;
        shape = inner;
    }
    return shape;
}

/* oneOf */

static bool forms_may_admit(Store *store, const Shape *shape, json_object *value) {
    for (const Form *form = shape->forms; form; form = form->next) {
        store_spend(store, 8 + (size_t)json_object_get_string_len(value) / 4);
        if ((form->kind == FORM_ARRAY && json_object_is_type(value, json_type_array)) ||
            (form->kind == FORM_OBJECT && json_object_is_type(value, json_type_object)))
            return true;
    }
    return shape_forms_admit(shape, value);
}

static bool has_only_literals_outside(Store *store, const Shape *shape, const Shape *other) {
    for (uint32_t i = 0; i < shape->literals.count; i++) {
        json_object *value = shape->literals.items[i].json;
        if (!store_spend(store, 1) || forms_may_admit(store, other, value))
            return false;
        for (uint32_t j = 0; j < other->literals.count; j++)
            if (same_value(store, value, other->literals.items[j].json))
                return false;
    }
    return !shape->forms;
}

static const Word *member_named(Store *store, const Form *form, const char *name) {
    store_spend(store, form->members.count * (1 + strlen(name) / 64));
    for (uint32_t i = 0; i < form->members.count; i++)
        if (strcmp(form->members.items[i].name, name) == 0)
            return &form->members.items[i];
    return NULL;
}

/* Whether what `written` writes has a member that `other` forbids, or lacks one that it needs. */
static bool object_misses(Store *store, const Form *written, const Form *other) {
    for (uint32_t i = 0; i < written->members.count && store_spend(store, 1); i++) {
        const Word *member = &written->members.items[i];
        const Word *twin = member_named(store, other, member->name);
        const Shape *allowed = twin ? twin->value : other->others;
        if (member->required && (twin || !other->has_patterns) &&
            (has_only_literals_outside(store, member->value, allowed) ||
             has_only_literals_outside(store, allowed, member->value)))
            return true;
    }
    for (uint32_t i = 0; i < other->members.count && store_spend(store, 1); i++) {
        if (!other->members.items[i].required)
            continue;
        const Word *own = member_named(store, written, other->members.items[i].name);
        if (own ? !own->value->forms && !own->value->literals.count : !written->unlisted_count)
            return true;
    }
    return false;
}

static bool forms_exclude(Store *store, const Form *a, const Form *b) {
    if (a->branch == b->branch || a->kind != b->kind)
        return true;
    switch (a->kind) {
    case FORM_NUMBER:
        return a->range.most < b->range.least || b->range.most < a->range.least;
    case FORM_STRING: {
        const StringRule *x = a->string, *y = b->plausible;
        const StringRule *both = spelling_rule(store, dfa_both(store, x->dfa, y->dfa),
                                               MAX(x->least, y->least), MIN(x->most, y->most));
        return both && !spelling_is_possible(both);
    }
    case FORM_ARRAY:
        return a->most < b->least || b->most < a->least;
    default:
        return object_misses(store, a, b);
    }
}

bool shape_branches_exclude(Store *store, const Shape *shape) {
    for (const Form *a = shape->forms; a; a = a->next)
        for (const Form *b = shape->forms; b; b = b->next)
            if (!store_spend(store, 1) || !forms_exclude(store, a, b))
                return false;
    const Word *words = shape->literals.items;
    for (uint32_t i = 0; i < shape->literals.count; i++) {
        if (!store_spend(store, i / 16) || forms_may_admit(store, shape, words[i].json))
            return false;
        for (uint32_t j = 0; j < i; j++)
            if (words[i].rank != words[j].rank && same_value(store, words[i].json, words[j].json))
                return false;
    }
    return true;
}

/* Words */

void words_add(Store *store, Buffer *words, Buffer *text, Word word) {
    word.text = store_copy(store, text->data, text->length);
    word.length = (uint32_t)text->length;
    store_spend(store, sizeof word / 8);
    buffer_add(words, &word, sizeof word);
    buffer_free(text);
}

int words_compare(const void *left, const void *right) {
    const Word *a = left, *b = right;
    int order = memcmp(a->text, b->text, MIN(a->length, b->length));
    return order                    ? order
           : a->length != b->length ? (int)a->length - (int)b->length
                                    : (int)a->rank - (int)b->rank;
}

Words words_finish(Store *store, Buffer *words) {
    Words sorted = {store_copy(store, words->data, words->length),
                    (uint32_t)(words->length / sizeof(Word))};
    qsort(sorted.items, sorted.count, sizeof(Word), words_compare);
    buffer_free(words);
    return sorted;
}

static uint32_t first_from(const Words *words, uint32_t low, uint32_t high, uint32_t at, int byte) {
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        const Word *word = &words->items[middle];
        if (word->length == at || (uint8_t)word->text[at] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

bool words_narrow(const Words *words, uint32_t *low, uint32_t *high, uint32_t at, int byte) {
    *low = first_from(words, *low, *high, at, byte);
    *high = first_from(words, *low, *high, at, byte + 1);
    return *low < *high;
}
