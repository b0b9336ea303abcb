#include "grammar/machine.h"

#include <string.h>

#include "base/memory.h"
#include "grammar/frame.h"

/* As frame_emit(), for a frame that is already kept. */
static void frame_resume(Machine *machine, uint32_t id) {
    for (size_t i = 0; i < machine->next.count; i++)
        if (machine->next.ids[i] == (int32_t)id)
            return;
    ids_push(&machine->next, (int32_t)id);
}

void frame_emit(Machine *machine, Frame frame) {
    frame_resume(machine, frame_keep(machine, frame));
}

size_t symbol_match(const Machine *machine, const char *text, int symbol) {
    const char *const *tags = machine->grammar->markup->tags;
    for (ControlTag tag = 0; *text == '<' && tag < TAG_COUNT; tag++)
        if (machine->tag_tokens >> tag & 1 && strncmp(text, tags[tag], strlen(tags[tag])) == 0)
            return symbol == TAG_SYMBOL + (int)tag ? strlen(tags[tag]) : 0;
    return *text && (uint8_t)*text == symbol;
}

/* Moves a frame that is among `words` on by the symbol. */
static bool narrow(const Words *words, Frame *frame, int symbol) {
    int mark = (uint8_t)*QUOTE_MARK;
    return symbol != mark && words_narrow(words, &frame->low, &frame->high, frame->at++,
                                          symbol == TAG_SYMBOL + TAG_QUOTE ? mark : symbol);
}

enum { NO_SYMBOL = -1 };

/* A frame that may come next takes the symbol, if there is one, or else waits for it. */
static void offer(Machine *machine, Frame frame, int symbol) {
    if (symbol == NO_SYMBOL)
        frame_emit(machine, frame);
    else
        frame_advance(machine, frame, symbol);
}

static Frame after_gap(Frame frame) {
    frame.blanks = 0;
    return frame;
}

static bool fits(uint32_t depth, uint32_t height) {
    return depth + height <= MAX_NESTING;
}

/* Counting stops where it no longer matters, so that long lists need no new frames. */
static uint32_t one_more(const Form *form, uint32_t count, uint32_t needed) {
    return form->most == UNLIMITED ? MIN(count + 1, MAX(form->least, needed)) : count + 1;
}

/* A string in SYNTAX_GEMMA. */
static Frame in_quote_tags(Machine *machine, const StringRule *rule, uint32_t parent) {
    const char *quote = machine->grammar->markup->tags[TAG_QUOTE];
    uint32_t closer = frame_keep(machine, frame_fixed(quote, parent));
    return frame_before(machine, quote,
                        (Frame){spelling_raw(rule), closer, FRAME_STRING, .blanks = NO_BLANKS});
}

/* Arrays */

static void offer_item(Machine *machine, Frame array) {
    const Form *form = array.rule;
    const Shape *item = array.count < form->prefix_count ? form->prefix[array.count] : form->others;
    if (array.count == form->most || !fits(array.depth, item->height))
        return;
    array.count = one_more(form, array.count, form->prefix_count);
    uint32_t after = frame_keep(machine, array);
    Frame value = {item, form->distinct ? distinct_end(machine) : after, FRAME_VALUE,
                   .depth = array.depth};
    if (!form->distinct || distinct_wrap(machine, &value, after, &array))
        frame_emit(machine, value);
}

static void offer_array_end(Machine *machine, const Frame *array, int symbol) {
    if (array->count >= ((const Form *)array->rule)->least)
        offer(machine, after_gap(frame_fixed("]", array->parent)), symbol);
}

/* Objects */

static bool is_xml(const Form *form) {
    return form->syntax == SYNTAX_XML;
}

/* Only JSON may have a gap before a key or a member's value. */
static uint8_t member_blanks(const Form *form) {
    return form->syntax == SYNTAX_JSON ? 0 : NO_BLANKS;
}

static bool has_seen(const Machine *machine, const Frame *object, uint32_t rank) {
    const Seen *seen = object->seen ? pool_bytes(&machine->pool, object->seen) : NULL;
    return seen && seen->ranks[rank / 8] >> rank % 8 & 1;
}

static bool has_room(const Frame *object) {
    return object->count + object->missing < ((const Form *)object->rule)->most;
}

/* In order, a member passes over those before it, and enough must be left. */
static bool any_key_is_due(const Machine *machine, const Frame *key) {
    const Form *form = key->rule;
    const Word *members = form->members.items;
    for (const Word *member = members + key->low; member < members + key->high; member++)
        if (!has_seen(machine, key, member->rank) && (member->required || has_room(key)) &&
            (!member->waits_for || has_seen(machine, key, member->waits_for - 1)) &&
            fits(key->depth, member->value->height) &&
            (!form->ordered ||
             form_can_fill(form, key->count + 1, member->rank + 1, MAX_NESTING - key->depth)))
            return true;
    return false;
}

/* The frame of a member's value, above that of the object after it. `listed` may be NULL. */
static Frame member_value(Machine *machine, const Frame *before, const Word *listed,
                          const Shape *value) {
    const Form *form = before->rule;
    Frame object = {form, before->parent, FRAME_OBJECT, before->depth, .blanks = NO_BLANKS};
    object.count = one_more(form, before->count, 0);
    object.missing = before->missing - (listed && listed->required);
    object.seen = before->seen;
    if (listed) {
        Seen seen = frame_seen(machine, before);
        for (uint32_t rank = form->ordered ? 0 : listed->rank; rank <= listed->rank; rank++)
            seen.ranks[rank / 8] |= (uint8_t)(1 << rank % 8);
        object.seen = seen_keep(machine, form, &seen);
    }
    uint32_t after = frame_keep(machine, object);
    if (is_xml(form))
        after = frame_keep(machine, frame_fixed("\n" XML_END_PARAMETER "\n", after));
    return (Frame){value, after, FRAME_VALUE, before->depth, .blanks = member_blanks(form)};
}

/* Keys that must differ have one spelling, so Gemma's are then bare if they can be. */
static void offer_other_key(Machine *machine, const Frame *object, const OtherMembers *others,
                            int symbol) {
    const Form *form = object->rule;
    bool distinct = form->distinct && object->count < form->least;
    uint32_t value = frame_keep(machine, member_value(machine, object, NULL, others->value));
    uint32_t after = frame_keep(machine, frame_fixed(is_xml(form) ? XML_AFTER_KEY : ":", value));
    uint32_t parent = distinct ? distinct_end(machine) : after;
    Frame key = {others->bare_keys ?: others->keys, parent, FRAME_STRING,
                 .blanks = member_blanks(form)};
    if (form->syntax == SYNTAX_GEMMA && !others->bare_keys)
        key = in_quote_tags(machine, others->keys, parent);
    else if (form->syntax == SYNTAX_GEMMA && !distinct)
        offer(machine, in_quote_tags(machine, others->keys, after), symbol);
    if (!distinct || distinct_wrap(machine, &key, after, object))
        offer(machine, frame_before(machine, is_xml(form) ? XML_PARAMETER : NULL, key), symbol);
}

static void offer_keys(Machine *machine, const Frame *object, int symbol) {
    const Form *form = object->rule;
    Frame key = *object;
    key.kind = FRAME_KEY;
    key.blanks = member_blanks(form);
    key.high = form->members.count;
    if (any_key_is_due(machine, &key))
        offer(machine, key, symbol);
    if (!has_room(object) || (form->ordered && object->missing))
        return;
    for (uint32_t i = 0; i < form->unlisted_count; i++)
        if (fits(object->depth, form->unlisted[i].value->height))
            offer_other_key(machine, object, &form->unlisted[i], symbol);
}

static void offer_object_end(Machine *machine, const Frame *object, int symbol) {
    const Form *form = object->rule;
    if (object->missing || object->count < form->least)
        return;
    offer(machine,
          is_xml(form) ? frame_fixed(XML_END_FUNCTION, object->parent)
                       : after_gap(frame_fixed("}", object->parent)),
          symbol);
}

static void advance_object(Machine *machine, const Frame *object, int symbol) {
    bool xml = is_xml(object->rule);
    if (symbol == (xml ? '<' : ','))
        offer_keys(machine, object, xml ? symbol : NO_SYMBOL);
    offer_object_end(machine, object, symbol);
}

static void advance_key(Machine *machine, Frame key, int symbol) {
    const Words *members = &((const Form *)key.rule)->members;
    if (!narrow(members, &key, symbol) || !any_key_is_due(machine, &key))
        return;
    const Word *member = &members->items[key.low];
    frame_emit(machine,
               member->length == key.at ? member_value(machine, &key, member, member->value) : key);
}

/* Values */

static void begin_form(Machine *machine, const Frame *value, const Form *form, int symbol) {
    Frame frame = {form, value->parent, .blanks = NO_BLANKS};
    if (form->kind == FORM_STRING && form->syntax == SYNTAX_GEMMA) {
        if (symbol == TAG_SYMBOL + TAG_QUOTE)
            frame_advance(machine, in_quote_tags(machine, form->string, value->parent), symbol);
        return;
    }
    if (form->kind == FORM_NUMBER || form->kind == FORM_STRING) {
        frame.kind = form->kind == FORM_NUMBER ? FRAME_NUMBER : FRAME_STRING;
        frame.rule = form->kind == FORM_NUMBER ? (const void *)&form->range : form->string;
        frame_advance(machine, frame, symbol);
        return;
    }
    frame.depth = value->depth + 1;
    if (form->kind == FORM_ARRAY) {
        frame.kind = FRAME_ARRAY;
        if (symbol == '[') {
            offer_item(machine, frame);
            offer_array_end(machine, &frame, NO_SYMBOL);
        }
        return;
    }
    frame.kind = FRAME_OBJECT;
    frame.missing = form->required_count;
    if (is_xml(form)) {
        advance_object(machine, &frame, symbol);
    } else if (symbol == '{') {
        offer_keys(machine, &frame, NO_SYMBOL);
        offer_object_end(machine, &frame, NO_SYMBOL);
    }
}

/* Only here can readings multiply without bound, so here those beyond the spare are left out. */
static void begin_value(Machine *machine, const Frame *value, int symbol) {
    const Shape *shape = value->rule;
    size_t before = machine->next.count;
    Frame literal = {&shape->literals, value->parent, FRAME_LITERAL, .blanks = NO_BLANKS};
    literal.high = shape->literals.count;
    if (literal.high)
        frame_advance(machine, literal, symbol);
    for (const Form *form = shape->forms; form; form = form->next) {
        size_t count = machine->next.count;
        if (count > before && machine->spare <= 0)
            break;
        if (fits(value->depth, form->height))
            begin_form(machine, value, form, symbol);
        machine->spare -= count > before && machine->next.count > count;
    }
}

static void advance_literal(Machine *machine, Frame frame, int symbol) {
    const Words *words = frame.rule;
    if (!narrow(words, &frame, symbol))
        return;
    if (words->items[frame.high - 1].length == frame.at)
        frame_resume(machine, frame.parent);
    else
        frame_emit(machine, frame);
}

static void values_advance(Machine *machine, Frame frame, int symbol) {
    const char *text = frame.rule;
    SpellingStep step;
    size_t matched;
    switch (frame.kind) {
    case FRAME_FIXED:
        if (!(matched = symbol_match(machine, text + frame.at, symbol)))
            break;
        frame.at += (uint32_t)matched;
        frame_resume(machine, text[frame.at] ? frame_keep(machine, frame) : frame.parent);
        break;
    case FRAME_VALUE:
        begin_value(machine, &frame, symbol);
        break;
    case FRAME_LITERAL:
        advance_literal(machine, frame, symbol);
        break;
    case FRAME_NUMBER:
        if (numeral_step(frame.rule, &frame.numeral, symbol))
            frame_emit(machine, frame);
        break;
    case FRAME_STRING:
        step = symbol < TAG_SYMBOL ? spelling_step(frame.rule, &frame.spelling, symbol)
                                   : SPELLING_REFUSED;
        if (step != SPELLING_REFUSED)
            frame_resume(machine,
                         step == SPELLING_TAKEN ? frame_keep(machine, frame) : frame.parent);
        break;
    case FRAME_ARRAY:
        if (symbol == ',')
            offer_item(machine, frame);
        offer_array_end(machine, &frame, symbol);
        break;
    case FRAME_OBJECT:
        advance_object(machine, &frame, symbol);
        break;
    case FRAME_DISTINCT:
        distinct_advance(machine, frame, symbol);
        break;
    default:
        advance_key(machine, frame, symbol);
    }
}

bool frame_may_end(const Frame *frame) {
    const StringRule *string = frame->rule;
    switch (frame->kind) {
    case FRAME_LITERAL:
        return ((const Words *)frame->rule)->items[frame->low].length == frame->at;
    case FRAME_NUMBER:
        return numeral_is_whole(frame->rule, &frame->numeral);
    case FRAME_STRING:
        return string->raw && spelling_is_whole(string, &frame->spelling);
    default:
        return false;
    }
}

/* Steps */

/* Templates write the JSON of a call on one line, and small models loop less that way. */
static bool is_in_gap(const Machine *machine, const Frame *frame, int symbol) {
    bool may_indent = machine->grammar->answer;
    return frame->blanks < NO_BLANKS &&
           (symbol == ' ' || (may_indent && symbol == (frame->blanks ? '\t' : '\n')));
}

/* A model may leave out the newline before a raw string's closer. Where the string would take the
 * closer for text, it may also end there; the next line tells which is meant. */
static void advance_early_closer(Machine *machine, Frame string) {
    Frame closer = frame_at(machine, string.parent);
    const char *text = closer.rule;
    if (closer.kind != FRAME_FIXED || text[closer.at++] != '\n')
        return;
    for (const char *at = text + closer.at; *at != '\n'; at++)
        if (spelling_step(string.rule, &string.spelling, *at) != SPELLING_TAKEN)
            return;
    frame_advance(machine, closer, '<');
}

void frame_advance(Machine *machine, Frame frame, int symbol) {
    if (is_in_gap(machine, &frame, symbol)) {
        frame.blanks = symbol == ' ' && !frame.blanks ? NO_BLANKS : frame.blanks + 1;
        frame_emit(machine, frame);
        return;
    }
    frame.blanks = NO_BLANKS;
    if (frame.kind >= FRAME_TOOL) {
        turn_advance(machine, frame, symbol);
        return;
    }
    values_advance(machine, frame, symbol);
    if (!frame_may_end(&frame))
        return;
    frame_advance(machine, frame_at(machine, frame.parent), symbol);
    if (frame.kind == FRAME_STRING && symbol == '<')
        advance_early_closer(machine, frame);
}

/* Places */

/* Any reading may be dropped without harm to what is written, as each can reach a valid end. The
 * first few hold every way on from the first, such as a raw string and its closer. */
enum { MAX_PATTERNED = 8, CROWDED_BYTES = 32 << 20, READINGS_WHEN_CROWDED = 4 };

static size_t reading_count(const Machine *machine, Place place) {
    return pool_length(&machine->pool, place) / sizeof(uint32_t);
}

static Frame reading(const Machine *machine, Place place, size_t index) {
    return frame_at(machine, ((const uint32_t *)pool_bytes(&machine->pool, place))[index]);
}

static Place take_next(Machine *machine) {
    size_t bytes = machine->next.count * sizeof(uint32_t);
    machine->next.count = 0;
    return bytes ? pool_add(&machine->pool, machine->next.ids, bytes) : 0;
}

Place machine_start(Machine *machine) {
    frame_emit(machine, turn_start(machine->grammar));
    return take_next(machine);
}

Place machine_ended(Machine *machine) {
    frame_emit(machine, (Frame){.kind = FRAME_END, .blanks = NO_BLANKS});
    return take_next(machine);
}

Place machine_step(Machine *machine, Place place, int symbol) {
    size_t count = reading_count(machine, place);
    machine->spare = MAX_ALTERNATIVES + 1 - (int)count;
    for (size_t i = 0; i < count; i++)
        frame_advance(machine, reading(machine, place, i), symbol);
    return take_next(machine);
}

bool machine_may_end(const Machine *machine, Place place) {
    for (size_t i = 0; i < reading_count(machine, place); i++) {
        Frame frame = reading(machine, place, i);
        if (frame_may_end(&frame))
            frame = frame_at(machine, frame.parent);
        if (frame.kind >= FRAME_TOOL && turn_may_end(&frame))
            return true;
    }
    return false;
}

static bool is_patterned(const Frame *frame) {
    const StringRule *rule = frame->rule;
    return frame->kind == FRAME_STRING && !rule->open[frame->spelling.state];
}

Place machine_settle(Machine *machine, Place place) {
    bool crowded = machine->pool.bytes.length > CROWDED_BYTES;
    size_t count = reading_count(machine, place), patterned = 0;
    if (count <= READINGS_WHEN_CROWDED)
        return place;
    for (size_t i = 0; i < (crowded ? READINGS_WHEN_CROWDED : count); i++) {
        Frame frame = reading(machine, place, i);
        if (!is_patterned(&frame) || ++patterned <= MAX_PATTERNED)
            frame_emit(machine, frame);
    }
    return take_next(machine);
}

static bool takes_plain_text(Machine *machine, Frame frame) {
    for (int symbol = 0; symbol <= UINT8_MAX && !machine->next.count; symbol++)
        if (is_plain((uint32_t)symbol))
            frame_advance(machine, frame, symbol);
    bool takes = machine->next.count;
    machine->next.count = 0;
    return takes;
}

/* Under a greatest length, a text could fill it and so be left with an earlier one's end. */
static bool frame_is_open(const Machine *machine, const Frame *frame, uint32_t *room) {
    if (frame->kind == FRAME_DISTINCT) {
        Frame inner = frame_at(machine, frame->distinct.inner);
        return frame_is_open(machine, &inner, room) &&
               (*room == UNLIMITED || distinct_is_new(frame));
    }
    *room = UNLIMITED;
    return frame->kind == FRAME_PROSE ||
           (frame->kind == FRAME_STRING && spelling_is_open(frame->rule, &frame->spelling, room));
}

/* A raw string has no quote to open it, so its first token comes before it has a frame. */
static bool begins_open(const Frame *frame, uint32_t *room) {
    const Shape *shape = frame->rule;
    for (const Form *form = frame->kind == FRAME_VALUE ? shape->forms : NULL; form;
         form = form->next)
        if (form->kind == FORM_STRING && spelling_is_open(form->string, &(Spelling){0}, room) &&
            (*room == UNLIMITED || (!shape->literals.count && !shape->forms->next)))
            return true;
    return false;
}

bool machine_is_open(Machine *machine, Place place, uint32_t *room) {
    size_t count = reading_count(machine, place);
    Frame first = reading(machine, place, 0);
    if (count == 1 && begins_open(&first, room))
        return true;
    bool open = false;
    uint32_t own;
    *room = 0;
    for (size_t i = 0; i < count; i++) {
        Frame frame = reading(machine, place, i);
        if (frame_is_open(machine, &frame, &own)) {
            open = true;
            *room = MAX(*room, own);
        }
    }
    for (size_t i = 0; open && *room != UNLIMITED && i < count; i++) {
        Frame frame = reading(machine, place, i);
        open = frame_is_open(machine, &frame, &own) || !takes_plain_text(machine, frame);
    }
    return open;
}

Prose machine_prose(const Machine *machine, Place place) {
    Frame frame = reading(machine, place, 0);
    return turn_prose(machine->grammar, &frame);
}

void machine_free(Machine *machine) {
    pool_free(&machine->pool);
    ids_free(&machine->next);
}
