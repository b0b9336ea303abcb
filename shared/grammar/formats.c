#include "grammar/formats.h"

#include <string.h>

#include "base/memory.h"

/* clang-format off */

#define WHOLE(pattern) "^(" pattern ")$"
#define HEX "[0-9a-fA-F]"

/* RFC 3339, without year 0 and leap seconds, which Python's types can't hold. Runs of digits are
 * bounded, so that a model can't stay in one. */
#define FOURS "(0[48]|[2468][048]|[13579][26])"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(\\d{4}-" DAY "|(\\d\\d" FOURS "|" FOURS "00)-02-29)"
#define DATED(rest) "^(?!0000)" DATE rest "$"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define SECONDS "(:[0-5]\\d(\\.\\d{1,9})?)"
#define ZONE "(Z|[+-]" CLOCK ")"
#define UNITS(a, b, c) \
    "(\\d{1,6}(" a "(\\d{1,6}" b "(\\d{1,6}" c ")?)?|" b "(\\d{1,6}" c ")?|" c "))"
#define DURATION \
    "P(" UNITS("Y", "M", "D") "(T" UNITS("H", "M", "S") ")?|T" UNITS("H", "M", "S") "|\\d{1,6}W)"

#define UUID(version, variant) \
    WHOLE(HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}")
#define UUID_OF(version) {"uuid" version, UUID(version, "[89abAB]"), .plausible = ANY_UUID}
#define ANY_UUID "^(urn:uuid:)?[-{}0-9a-fA-F]{32,}$"

#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 "((" OCTET "\\.){3}" OCTET ")"
#define GROUP HEX "{1,4}"
#define UP_TO(more) "(" GROUP "(:" GROUP "){0," #more "})?"
#define IPV6 \
    "(::(" UP_TO(6) "|(ffff:|FFFF:)?" IPV4 ")|" GROUP "(::" UP_TO(5) "|:" GROUP "(::" UP_TO(4) \
    "|:" GROUP "(::" UP_TO(3) "|:" GROUP "(::" UP_TO(2) "|:" GROUP "(::" UP_TO(1) \
    "|:" GROUP "(::" UP_TO(0) "|:" GROUP "(::|:" GROUP "))))))))"
#define CIDR4 IPV4 "/(3[0-2]|[12]?\\d)"
#define CIDR6 IPV6 "/(12[0-8]|1[01]\\d|[1-9]?\\d)"
#define ANY_IPV4 "^[\\d.]+(/.*)?$"
#define ANY_IPV6 "^[0-9a-fA-F]*:[0-9a-fA-F]*:"

/* RFC 1123. The last label begins with a letter, or a name could pass for an address. */
#define LABEL_REST "([a-zA-Z0-9-]*[a-zA-Z0-9])?"
#define LABEL "[a-zA-Z0-9]" LABEL_REST
#define SHORT_LABELS "[^.]{1,63}(\\.[^.]{1,63})*$"
#define HOSTNAME "^(?=" SHORT_LABELS ")(" LABEL "\\.)*[a-zA-Z]" LABEL_REST "$"
#define ANY_HOSTNAME "^[^ @:/]+$"

/* RFC 5321's dot-atom, at a domain with a dot. IDNA keeps labels that begin ??-- for xn--. */
#define ATOM "[\\w!#$%&'*+/=?^`{|}~-]+"
#define EMAIL \
    "^(?=[^@]{1,64}@" SHORT_LABELS ")(?![^@]*@(.*\\.)?([^x.][^.]|x[^n.])--)" \
    ATOM "(\\." ATOM ")*@(" LABEL "\\.)+[a-zA-Z]{2,}$"

/* RFC 3986, as far as WHATWG's parser agrees: the web's schemes need a host, and file: takes no
 * user or port. `more` has the further characters of an IRI. */
#define IN_URI(more) "([\\w.~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define PORT "(\\d{1,4}|[1-5]\\d{4}|6[0-4]\\d{3}|65[0-4]\\d\\d|655[0-2]\\d|6553[0-5])"
#define HOST "(([\\w-]+\\.)*[a-zA-Z_][\\w-]*|" IPV4 "|\\[" IPV6 "\\])(:" PORT ")?"
#define USER "(([\\w.~!$&'()*+;=:-]|%" HEX HEX ")+@)?"
#define SCHEME "[a-z][a-z0-9+.-]{0,31}:"
#define PATH(more) "(/" IN_URI(":@/" more) "*)?"
#define QUERY(more) "(\\?" IN_URI(":@/?" more) "*)?(#" IN_URI(":@/?" more) "*)?$"
#define URI_START "^(?!(https?|wss?|ftp):(/?([^/]|$)|///))(?!file://[^/?#]*[:@])"
#define AFTER_SCHEME(more) "(//" USER HOST "|(/|///)?" IN_URI(":@" more) "+)"
#define URI(more) URI_START SCHEME AFTER_SCHEME(more) PATH(more) QUERY(more)
#define REFERENCE(more) \
    URI_START "((" SCHEME AFTER_SCHEME(more) "|//" USER HOST "|/" IN_URI(":@" more) "+|" \
    IN_URI("@" more) "+)" PATH(more) "|/?)" QUERY(more)
#define BEYOND_ASCII "\\u00a0-\\ud7ff"
#define ANY_URI "^[a-zA-Z][a-zA-Z0-9+.-]*:"

/* RFC 6570 and RFC 6901. */
#define VARIABLE "[a-zA-Z0-9]\\w*(\\*|:[1-9]\\d{0,2})?"
#define TEMPLATE "([\\w.~!$&()*+,;=:@/?#-]|%" HEX HEX "|\\{[+#./;?&]?" VARIABLE "(," VARIABLE ")*\\})*"
#define POINTER "(/([^~]|~[01])*)?"

#define BASE64(more) \
    WHOLE("([a-zA-Z0-9" more "]{4})*([a-zA-Z0-9" more "]{2}([a-zA-Z0-9" more "]|=)=)?")

static const StringFormat formats[] = {
    {"date-time", DATED("T" CLOCK SECONDS ZONE), "^" DATE "[Tt ][^@]*$",
     .local = DATED("T" CLOCK SECONDS "?Z?")},
    {"date", DATED(""), .plausible = WHOLE(DATE)},
    {"time", WHOLE(CLOCK SECONDS ZONE), "^" CLOCK, .local = WHOLE(CLOCK SECONDS "?")},
    {"duration", WHOLE(DURATION), .plausible = "^[-+]?[Pp]"},
    {"email", EMAIL, "@", .longest = 254},
    {"idn-email", EMAIL, "@", .longest = 254},
    {"hostname", HOSTNAME, ANY_HOSTNAME, .longest = 253},
    {"idn-hostname", HOSTNAME, ANY_HOSTNAME, .longest = 253},
    {"ipv4", .written = WHOLE(IPV4)},
    {"ipv6", WHOLE(IPV6), .plausible = ANY_IPV6},
    {"uuid", UUID(HEX, HEX), .plausible = ANY_UUID},
    {"uri", URI(""), .plausible = ANY_URI},
    {"iri", URI(BEYOND_ASCII), .plausible = ANY_URI},
    {"uri-reference", REFERENCE(""), .plausible = ""},
    {"iri-reference", REFERENCE(BEYOND_ASCII), .plausible = ""},
    {"uri-template", WHOLE(TEMPLATE), .plausible = ""},
    {"json-pointer", .written = WHOLE(POINTER)},
    {"relative-json-pointer", WHOLE("[1-9]?\\d(#|" POINTER ")"), .plausible = "^\\d"},
};

/* Those of pydantic and zod. The two don't always mean the same by a name, and zod says what it means
 * with a pattern. */
static const StringFormat library_formats[] = {
    UUID_OF("1"), UUID_OF("3"), UUID_OF("4"), UUID_OF("5"), UUID_OF("6"), UUID_OF("7"), UUID_OF("8"),
    {"name-email", EMAIL, "@", .longest = 254},
    {"url", URI(""), .plausible = ANY_URI},
    {"multi-host-uri", URI_START SCHEME "//" USER HOST "(," HOST ")*" PATH("") QUERY(""),
     .plausible = ANY_URI},
    {"ipvanyaddress", WHOLE(IPV4 "|" IPV6), .plausible = ANY_IPV4 "|" ANY_IPV6},
    {"ipv4interface", WHOLE(CIDR4), .plausible = ANY_IPV4},
    {"ipv6interface", WHOLE(CIDR6), .plausible = ANY_IPV6},
    {"ipvanyinterface", WHOLE(CIDR4 "|" CIDR6), .plausible = ANY_IPV4 "|" ANY_IPV6},
    {"ipv4network", WHOLE(CIDR4), .plausible = ANY_IPV4},
    {"ipv6network", WHOLE(CIDR6), .plausible = ANY_IPV6},
    {"ipvanynetwork", WHOLE(CIDR4 "|" CIDR6), .plausible = ANY_IPV4 "|" ANY_IPV6},
    {"base64", BASE64("+/"), .plausible = ""},
    {"base64url", BASE64("_-"), .plausible = ""},
};

/* clang-format on */

static const StringFormat *find(const StringFormat *list, size_t count, const char *name) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(list[i].name, name) == 0)
            return &list[i];
    return NULL;
}

const StringFormat *format_named(const char *name, bool has_pattern) {
    const StringFormat *found = find(formats, COUNT_OF(formats), name);
    return found || has_pattern ? found : find(library_formats, COUNT_OF(library_formats), name);
}
