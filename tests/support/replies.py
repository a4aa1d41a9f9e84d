"""Awkward replies: how we read each, and, where lmms-eval's `extract_mcq_answer` differs, how it does and why."""

OPTIONS = ["A red car", "A dog", "Blue", "Two cats"]
GUESS = "it guesses among several letters, and we take none"
INSIDE = "it takes a capital inside a word for a letter"
ARTICLE = "it takes the article A for a letter"
CASE = "it does not read a letter in lower case"
TEXT = "it does not match an option's text"

REPLIES = [
    ("B", "B"),
    (" (C)", "C"),
    ("D.", "D"),
    ("B) A dog", "B"),
    ("B. A dog", "B"),
    ("**C**", "C"),
    ("Answer: D", "D"),
    ("The answer is (B).", "B"),
    ("The best option is C, since the sky is shown.", "C"),
    ("I think it is D", "D"),
    ("A is correct.", "A"),
    ("Option B", "B"),
    ("<think>A or C?</think>D", "D"),
    ("答案是 B", "B"),
    ("答案是B", "B"),
    ("The answer is A as it is red", "A"),
    ("Option A seems right", "A"),
    ("B, since it barks", "B"),
    ("", None),
    ("E", None),
    ("I cannot tell.", None),
    ("b", "B", None, CASE),
    ("the answer is c.", "C", None, CASE),
    ("two cats", "D", None, TEXT),
    ("It shows two cats.", "D", None, TEXT),
    ("A dog", "B", "A", ARTICLE),
    ("A man walks by.", None, "A", ARTICLE),
    ("Blue", "C", "B", INSIDE),
    ("Cannot be determined", None, "C", INSIDE),
    ("The answer is B. A dog barks.", "B", "A", ARTICLE),
    ("B\nI would not pick C.", "B"),
    ("A, B or C", None, "A", GUESS),
    ("B or C", None, "B", GUESS),
    ("The answer is A or B", None, "B", GUESS),
    ("A. No, wait: the answer is D.", "D", "A", "it prefers the first letter to a later correction"),
]
