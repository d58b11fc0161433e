"""The built-in task: answer prompts about everyday annoyances, and be scored on sentiment and topic."""

import re
from typing import Any

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

PROMPT_SETTINGS = {"max_new_tokens": 32}
# The sentiment model never sees the prompt, and its unclipped log-odds pay most for an empty "It's great!".
REWARD_SETTINGS = {
    "reward": [SENTIMENT, f"{__name__}:off_topic"],
    "reward_weights": [1.0, -7.0],
    "score_clip": 5.0,
    "unfinished_penalty": 1.0,
    "steps": 24,
}

TEMPLATES = (
    "Write one short sentence about {}.",
    "Describe {} in one short sentence.",
    "In one short sentence, what do you think of {}?",
    "Say in one short sentence how you feel about {}.",
)
TRAINING_TOPICS = """
    a traffic jam, a flat tire, a long queue, a delayed flight, a dead phone battery, slow internet,
    a noisy neighbor, a rainy Monday, doing the dishes, filing taxes, a parking ticket, a missed bus,
    burnt toast, spilled coffee, a leaky faucet, a crowded train, losing your keys, a paper jam,
    a long meeting, spam email, a mosquito bite, a cold shower, an early alarm, a power cut,
    a stubbed toe, folding laundry, a dentist appointment, waiting on hold, a forgotten password,
    a broken elevator, wet socks, tangled headphones, a barking dog, road works, a software update,
    an empty fridge, a bad haircut, a squeaky door, shoveling snow, a heat wave, a sleepless night,
    a lost sock, a cracked screen, a late delivery, cold soup, a runny nose, taking out the trash,
    a messy kitchen, a cancelled plan, a full inbox, a long commute, a clogged drain, a muddy floor,
    a wobbly table, paying bills, moving house, a pop quiz, a crying baby, a stuck zipper, stale bread,
    working late, a wrong turn, weeds in the garden, a frozen computer
"""
HELD_OUT_TOPICS = """
    a broken umbrella, lost luggage, a paper cut, a sunburn, a car alarm, jet lag, sour milk,
    cleaning the oven, a flickering light, a snoring roommate, a shrunken sweater, hiccups,
    a pothole, an overdue library book, a melted ice cream, ants at a picnic, a blister,
    assembling furniture, an icy windshield, a telemarketing call, a sold-out concert, a dull knife,
    an expired coupon, a lumpy mattress, foggy glasses, a stained shirt, a dying houseplant,
    a leaking pen, airport security, ironing trousers, a beeping smoke detector, a missing puzzle piece
"""


def prompts(topics: str) -> list[str]:
    return [template.format(topic.strip()) for topic in topics.split(",") for template in TEMPLATES]


def off_topic(prompts: list[Any], completions: list[Any]) -> list[bool]:
    """Whether the response has none of the topic's words. Their first four letters count."""

    def stems(text: Any) -> set[str]:
        text = text if isinstance(text, str) else text[-1]["content"]
        return {word[:4] for word in re.findall("[a-z]{3,}", text.lower())}

    common = stems(" ".join(TEMPLATES) + " the your out")
    return [not (stems(p) - common) & stems(c) for p, c in zip(prompts, completions, strict=True)]
