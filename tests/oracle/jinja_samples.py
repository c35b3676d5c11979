"""Seeded generators of Jinja expressions, templates and conversations.

Only the variables' strings hold USERS_MARK, and only the generated templates hold OWN_MARK.
"""

import struct

USERS_MARK = "§"
OWN_MARK = "¤"

VARIABLES = {
    "s": " A§b, straße\tΟΔΟΣ İ😀 \n",
    "t": "§ <b>'q'</b> \"r\"\r\n\n\\ \x00\x1f\x7f\u00a0\u200b\u2028z",
    "w": "a§,b,,a§",
    "e": "",
    "i": 7,
    "j": -3,
    "x": 2.5,
    "yes": True,
    "nil": None,
    "digits": " 1_2 ",
    "ns": [3, 1, 2.0, 1],
    "ws": ["b§", "B§", "a", "é§"],
    "d": {"b§": 1, "A": [1, None, {"k": "v§"}], "items": "it§", "c": 1e22, "e": {}},
    "ms": [{"k": "u§", "n": 2}, {"k": "a§", "n": 1, "o": {"p": []}}, {"k": "U§", "n": 2}],
}

# Each capital in a pattern stands for an expression: String, Integer, Number, Boolean, List, Dict or Any. G is a
# generator, used at once because Python's are lazy.
PATTERNS = {
    "S": """S + S; A ~ A; S * 2; S[I]; S[I:I]; S[:I]; S[I::I]; S[::-1]; A|string; A|trim; S|trim(S); A|upper; A|lower
        S|capitalize; S|title; S.title(); S.capitalize(); S.strip(); S.lstrip(S); S.rstrip(S); S.rstrip(); S.upper()
        S.replace(S, S); S.replace(S, S, I); A|replace(S, A); S|replace(S, S, count=1); L|join; L|join(S); G|join(', ')
        S.join(ws); A|tojson; A|tojson(indent=2); A|tojson(true, sort_keys=true); A|tojson(separators=(',', ':'))
        A|tojson(indent='\\t'); A|tojson(indent=0); S|indent; S|indent(2, B, B); S|indent('¤', blank=true); S|safe; A|e
        S|reverse; '%s¤%r%%' % (A, A); '%d' % I; '%s-%s'|format(A, I); '{}¤{{}}{}'.format(A, A); S.removeprefix(S)
        '{1}{k}{0}'.format(A, A, k=A); S.removesuffix(S); ms|join('¤', 'k'); S|first; S|last; S or S; S if B else S""",
    "I": """I + I; I - I; I * I; I // I; I % I; (I) ** 2; -I; +I; A|length; A|int; S|int(5, 16); I|abs; S.find(S)
        S.rfind(S); S.find(S, I, I); S.count(S); S.count(S, I); S.index(S); (L|list).count(A); ns.index(I); I|round""",
    "N": """I; N + N; N - N; N * N; N / N; N // N; N % N; 2 ** I; (N|abs) ** 0.5; -N; A|float; N|abs; N|round
        N|round(1); N|round(1, 'ceil'); N|round(method='floor'); ns|sum; ms|sum('n', N); B + N""",
    "B": """A == A; A != A; N < N; N <= N <= N; S > S; S >= S; L < L; A in L; S in S; S not in D; A in (A, A); not A
        A is defined; A is undefined; A is none; A is not string; A is mapping; A is iterable; A is sequence
        A is number; A is integer; A is float; A is boolean; A is true; A is false; A is callable; I is odd; I is even
        I is divisibleby 3; S is lower; S is upper; A is eq(A); N is gt(N); A is in(L); A is sameas none; B and B
        B or B; S.startswith(S); S.endswith((S, S)); S.startswith(S, I); S.endswith(S, I, I); S.isspace(); S.isdigit()
        S.isalpha(); S.isalnum(); D.items is callable; D['items'] is string; D.pop is defined; S.title is defined
        ns|select is sequence; not []|select; S is escaped""",
    "L": """[A, A]; [A,]; (A, A); (A,); L + L; L * 2; L[I:]; L[I:I:I]; L[::-1]; A|list; G|list; S.split(); S.split(S)
        S.split(S, I); S.split(none, I); S.rsplit(S, 1); S.rsplit(maxsplit=I); S.splitlines(); S.splitlines(true)
        S.partition(S); S.rpartition(S); ws|sort; ws|sort(false, B); ns|sort(reverse=true); ms|sort(attribute='k')
        D|dictsort; D|dictsort(B, reverse=true); range(I)[I:]|list; range(I, I, I)[::I]|list; D.keys()|list
        D.values()|list; D.items()|list""",
    "G": """L|select; L|reject('string'); L|select('equalto', A); ms|selectattr('o'); ms|rejectattr('n', '>', I)
        ms|map(attribute='o.p', default=A); ms|map(attribute='k'); L|map('string'); ws|map('replace', S, S); D|items
        ws|unique; ns|unique; ms|unique(attribute='k'); L|reverse; nil|map('trim')""",
    "D": "{S: A, 'k': A}; {I: A}; dict(a=A, b=A); dict(D, z=A); dict(D|dictsort); d.A[2]; ms[I]",
    "A": """L[I]; D[S]; D.k; D.get(S); D.get(S, A); A|default(A); A|d(A, true); A if B; A or A; A and A; L|first; L|last
        ns|min; ws|max; ms|max(attribute='n'); A.k; A[I]; ms.0.k; A + A; namespace(a=A).a""",
}
CHOICES = {kind: text.replace("\n", ";").split(";") for kind, text in PATTERNS.items()}
LEAVES = {
    "S": [
        "s",
        "t",
        "w",
        "e",
        "digits",
        "','",
        "' '",
        "'a'",
        "'b'",
        '"¤ x-y"',
        r"'\x41\u00e9\n\q\101'",
        "'a' '¤'",
        "'1e2'",
    ],
    "I": ["i", "j", "0", "1", "2", "3", "(-1)", "(-2)", "0x1F", "1_0"],
    "N": ["x", "i", "0.1", "1e16", "1.5e-5", "0.0", "100.0", "(-2.675)"],
    "B": ["yes", "true", "False"],
    "L": ["ns", "ws", "ms", "[]", "()", "d.A"],
    "G": ["ns"],
    "D": ["d", "{}", "d.e"],
    "A": ["nil", "missing", "none"],
}


def expression(random, depth, kind="A"):
    if kind != "G" and random.random() < 0.03:
        return random.choice([*VARIABLES, "missing"])  # most likely of the wrong type
    if kind == "A" and random.random() < 0.8:
        kind = random.choice("SSSINBLD")
    if depth == 0 or random.random() < 0.15:
        return random.choice(LEAVES[kind])
    pattern = f" {random.choice(CHOICES[kind]).strip()} "
    text = ""
    for before, letter, after in zip(pattern, pattern[1:], pattern[2:], strict=False):
        is_slot = letter in LEAVES and not (before.isalnum() or after.isalnum() or before == ".")
        text += expression(random, depth - 1, letter) if is_slot else letter
    return f"({text})" if kind == "G" or random.random() < 0.9 else text


def floats(random, count):
    bits = [struct.unpack("<d", random.randbytes(8))[0] for _ in range(count)]
    decimals = [round(random.uniform(-1, 1), random.randrange(18)) * 10 ** random.randint(-6, 18) for _ in range(count)]
    return [x for x in bits if x - x == 0] + decimals + [2.0**n for n in range(-1074, 1024)] + [-0.0, 10**30, -(2**63)]


def statements(random, depth, in_loop=False):
    """Tags that read and write a few names, with every kind of white space and its control."""

    def space():
        return random.choice(
            ["", "", " ", "\n", "\n  ", " \n\t", "\r\n ", "\r", "\n\n", "¤ ", "\n\u00a0", "\n¤\n", "{ "]
        )

    def tag(text, opener="{%", closer="%}"):
        left, right = (random.choice(["", "", "-", "+"]) for _ in range(2))
        return f"{space()}{opener}{left} {text} {right.strip('+') if opener == '{{' else right}{closer}{space()}"

    def show(text):
        return tag(text, "{{", "}}")

    def body(loop=in_loop):
        return statements(random, depth - 1, loop)

    def otherwise(chance):
        return tag("else") + body() if random.random() < chance else ""

    name, other = random.choices("abc", k=2)
    value = random.choice([other, f"{other} ~ w", "n.v", "i", "'¤'", f"[{other}]", "{'k': {'k': s}}"])
    test = random.choice([other, f"{other} is string", "n.c < 3", "n.c is odd", "not n.v", "yes"])
    source = random.choice(["ws", "range(3)", "[]", "d", "'ab'", "missing", "ns[::-1]"]) + random.choice(
        ["", f" if {test}"]
    )
    field = random.choice(
        ["index", "index0", "first", "last", "length", "revindex", "revindex0", "previtem", "nextitem", "cycle(1,w)"]
    )
    makers = [
        lambda: show(value),
        lambda: show(name),
        lambda: tag(f"set {name} = {value}"),
        lambda: tag(f"set {name}, {other} = {other}, {value}"),
        lambda: tag(f"set n.v = (n.v ~ {name})[-20:]"),
        lambda: tag("set n.c = n.c + 1"),
        lambda: tag("note {{ %}", "{#", "#}"),
        lambda: space() + random.choice(["{% raw %}", "{%- raw -%}"]) + space() + "{{ a }}{% if" + tag("endraw"),
    ]
    if in_loop:
        makers += [
            lambda: show(f"loop.{field}"),
            lambda: tag(f"if {test}") + tag(random.choice(["break", "continue"])) + tag("endif"),
        ]
    if depth:
        arguments = random.choice(["", "w", "q=i", "1, 2", "b=s"])
        makers += [
            lambda: tag(f"if {test}") + body() + tag(f"elif {name}") + body() + otherwise(0.5) + tag("endif"),
            lambda: tag(f"for {name} in {source}") + body(True) + otherwise(0.3) + tag("endfor"),
            lambda: tag(f"for {name} in {source}") + body(True) + tag("endfor"),
            lambda: tag("for a, (b, c) in [(1, 'xy'), (w, (2, 3))]") + body(True) + tag("endfor"),
            lambda: tag(f"set {name}{random.choice(['', '|trim|upper'])}") + body(False) + tag("endset"),
            lambda: tag("filter trim") + body(False) + tag("endfilter"),
            lambda: tag(f"with {name} = {value}") + body() + tag("endwith"),
            lambda: tag("generation") + body(False) + tag("endgeneration"),
            lambda: tag("macro m(b, q=b ~ '¤')") + body(False) + show("q") + tag("endmacro") + show(f"m({arguments})"),
            lambda: tag(f"call({name}) twice(i, w, k=1)") + body(False) + tag("endcall"),
        ]
    return "".join(random.choice(makers)() for _ in range(random.randint(1, 3)))


def template(random):
    return (
        "{% set n = namespace(v='', c=0) %}{% set a, b, c = 0, '', none %}"
        "{% macro twice(p) %}{{ caller(p) }}{{ caller(varargs) }}{{ kwargs }}{{ a }}{% endmacro %}"
        + statements(random, 3)
        + "{{ a }}{{ b }}{{ c }}{{ n.v }}{{ n.c }}"
        + random.choice(["", "\n", "\n\n", "\r\n"])
    )


def text(random):
    pieces = [
        "word§",
        " ",
        "\n",
        "<|§|>",
        "é😀§",
        "\"§'",
        "\\§",
        "{{ § }}",
        "<think>§</think>",
        "<|channel>§<channel|>",
    ]
    return "".join(random.choices(pieces, k=random.randint(0, 5)))


def json_value(random, depth=2):
    kind = random.randrange(6 if depth else 4)
    if kind < 2:
        return text(random)
    if kind < 4:
        return random.choice([None, True, False, 0, -12, 1.0, 2.5e-7, 1e21, 10**25])
    items = [json_value(random, depth - 1) for _ in range(random.randrange(3))]
    return items if kind == 4 else {random.choice(["role", "Z§", "a§"]): item for item in items}


def schema(random, depth, kind=None):
    kind = kind or random.choice(["string", "integer", "number", "boolean", "array", "object"][: 6 if depth else 4])
    result = {"type": kind, "description": text(random)}
    if kind == "array":
        result["items"] = schema(random, depth - 1)
    elif kind == "object":
        names = random.sample(["path§", "Limit§", "type", "b§"], random.randint(0, 3))
        result |= {"properties": {name: schema(random, depth - 1) for name in names}, "required": names[:2]}
    elif random.random() < 0.4:
        result |= random.choice([{"enum": ["a§", "b§"]}, {"default": json_value(random, 1)}, {"nullable": True}])
    return result


def assistant_turn(random, tools, number):
    reply = {"role": "assistant", "content": text(random)}
    if random.random() < 0.5:
        reply["reasoning_content"] = text(random)
    if not tools or random.random() < 0.4:
        return [reply]
    reply["tool_calls"], results = [], []
    for index in range(random.choice([1, 1, 2])):
        call_id, name = f"c{number:06}{index:02}", random.choice(tools)["function"]["name"]
        arguments = {key: json_value(random) for key in random.sample(["path§", "B§", "role"], random.randint(0, 3))}
        reply["tool_calls"].append(
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        )
        results.append({"role": "tool", "tool_call_id": call_id, "name": name, "content": text(random)})
    return [reply, *results, *assistant_turn(random, tools, number + 1)]


def conversation(random, turns):
    """The variables of one rendering."""
    tools = [
        {
            "type": "function",
            "function": {"name": name, "description": text(random), "parameters": schema(random, 3, "object")},
        }
        for name in ["read§", "run§"][: random.randrange(3)]
    ]
    messages = [{"role": "system", "content": text(random)}] if random.random() < 0.6 else []
    for turn in range(turns):
        content = [{"type": "text", "text": text(random)}] if random.random() < 0.1 else text(random)
        messages.append({"role": "user", "content": content})
        if turn < turns - 1 or random.random() < 0.5:
            messages += assistant_turn(random, tools, turn * 100)
    if messages[-2:][0]["role"] == "tool" and random.random() < 0.5:
        messages.pop()
    variables = {"messages": messages, "add_generation_prompt": random.random() < 0.8}
    variables |= {"bos_token": "<|bos|>", "eos_token": "<|eos|>"}
    variables |= {"tools": tools} if tools else random.choice([{}, {"tools": None}])
    return variables | random.choice([{}, {"enable_thinking": True}, {"enable_thinking": False}])
