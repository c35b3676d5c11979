"""Seeded text that reaches the corners of a tokenizer."""

import random
import unicodedata
from pathlib import Path

CODE = Path(__file__).read_text() + (Path(__file__).parent / "dump_tokens.c").read_text()
SPACES = " " * 12 + "\n\n\n\t\r\v\f\x1c\x1f\x85\xa0\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u3000\ufeff"
WORDS = (
    "the Quick don't I'LL we'Re it'\u017f 'tis x86_64 3.14159 1234567890 1,000 \u0663\u0664 \xbd \u2167 "
    "https://example.com/a?b=c snake_case camelCase === -> ... \x00 \x04 \x7f \ufffd <| |> <think "
    "caf\xe9 cafe\u0301 \u212b \u212a >\u0338 \u1e0b\u0323 q\u0307\u0323 \u0958 \u0344 \u0f73 \u0b47\u0b3e "
    "\u1112\u1161\u11ab \uac00\u11a7 \uac00\u11a8 \ufa10 \U0001d160 \u2764\ufe0f \U0001f1ef\U0001f1f5 "
    "\U0001f468\u200d\U0001f469\u200d\U0001f467 \U0001f44d\U0001f3fd 1\ufe0f\u20e3 "
    "Привет 你好，世界 こんにちは 안녕하세요 "
    "नमस्ते สวัสดี مَرْحَبًا שָׁלוֹם Việt"
)
# Libraries differ in their Unicode versions, so the scripts are drawn from what all of them know.
BLOCKS = [(0, 0x7F), (0x80, 0x2FF), (0x300, 0x36F), (0x370, 0x4FF), (0x590, 0x6FF), (0x900, 0x9FF), (0xB80, 0xBFF)]
BLOCKS += [(0xE00, 0xFFF), (0x1100, 0x11FF), (0x1E00, 0x1FFF), (0x2000, 0x27FF), (0x3000, 0x30FF), (0x4E00, 0x6000)]
BLOCKS += [(0xAC00, 0xB000), (0xF900, 0xFFEF), (0x1D100, 0x1D7FF), (0x20000, 0x20100)]
SCRIPTS = [[chr(c) for c in range(a, b + 1) if unicodedata.ucd_3_2_0.category(chr(c)) != "Cn"] for a, b in BLOCKS]
SCRIPTS.append([chr(c) for c in range(0x1F600, 0x1F650)])


def fragment(generator: random.Random, added: list[str]) -> str:
    start = generator.randrange(len(CODE))
    kinds = [
        lambda: CODE[start : start + generator.randrange(120)],
        lambda: generator.choice(WORDS.split(" ")),
        lambda: generator.choice(WORDS.split(" ")) + " ",
        lambda: "".join(generator.choices(SPACES, k=generator.randrange(1, 6))),
        lambda: "".join(generator.choices(generator.choice(SCRIPTS), k=generator.randrange(1, 12))),
        lambda: generator.choice(added),
        lambda: "".join(generator.choices(generator.choice([" ", "=-", "aehnst", "0"]), k=generator.randrange(150))),
    ]
    return generator.choices(kinds, [3, 4, 3, 4, 5, 1, 0.5])[0]()


def generated_texts(added: list[str], count: int = 600) -> list[str]:
    """`added` holds the spellings of added tokens to mix in."""
    generator = random.Random(1)
    texts = ["".join(fragment(generator, added) for _ in range(generator.randrange(25))) for _ in range(count)]
    huge = [" " * 20000 + "x", "ab" * 10000, " \n" * 5000, "a" + "\u0301\u0323" * 2000]
    return [*texts, *huge, "".join(texts[:100]), "".join(generator.choices("aehnst", k=20000))]
