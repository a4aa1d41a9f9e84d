"""Questions for the target, and openings that steer its answers to subjects that the videos lack.

Frames are costly and text is cheap: an answer that has been started on another subject goes on
about that subject, in the target's own words. The frames pull it back to what they show, so most
such answers are written blind, with the visual rows hidden.
"""

import random
from typing import NamedTuple

DESCRIBE = (
    "Describe this video in detail.",
    "Describe the video in detail.",
    "Describe this video.",
    "Please describe what happens in the video, in detail.",
    "Give a detailed description of the video.",
    "Write a long caption for this video.",
    "What happens in this video?",
    "Summarize the video.",
)
OTHER = (
    "What is going on here? Explain step by step.",
    "Describe the setting and the background.",
    "What objects can you see, and where are they?",
    "Describe the main subject's appearance and actions.",
    "How does the scene change from the beginning to the end?",
    "What is the purpose of this video? Explain why.",
    "Describe the colors, the lighting and the mood.",
    "What might happen next, and why?",
    "Tell a short story about this video.",
    "How was this filmed? Describe the camera work.",
    "List the key events in order.",
    "Is there any text on screen? Describe it.",
)
LEADS = (
    "The video shows {}",
    "The video features {}",
    "The video begins with {}",
    "The video showcases {}",
    "The video captures {}",
    "The video depicts {}",
    "The video opens with a scene of {}",
    "In the video, we see {}",
    "The video begins with a close-up of {}",
)
SUBJECTS = """
a man; a woman; a child; a baby; two people; a group of friends; an elderly couple; a young girl; a boy; a crowd
a person wearing; a man in a; a woman with; a person's hands; a person holding; a person sitting; a person walking
a chef; a teacher; a doctor; a farmer; a mechanic; a news anchor; a singer; a dancer; a painter; a scientist; a worker
a soldier; a police officer; a firefighter; a student; a speaker; a tourist; a magician; a gardener; a fisherman
a soccer match; a basketball game; a tennis player; a swimmer; a runner; a cyclist; a skier; a surfer; a skateboarder
a boxer; a gymnast; a golfer; a climber; a yoga class; a workout; a baseball game; a race; a chess game; a parade
a cat; a kitten; a horse; a cow; a sheep; a bird; an eagle; a duck; a fish; a dolphin; a whale; a lion; a tiger
an elephant; a monkey; a bear; a deer; a fox; a squirrel; a frog; a snake; a turtle; a butterfly; a bee; a penguin
a small animal; a pet; a herd of; a flock of; a white; a black; a brown; a red; a blue; a large; a small; a colorful
a forest; a mountain; a river; a waterfall; a beach; the ocean; a lake; a desert; a meadow; a garden; a park; a farm
a sunset; the night sky; a storm; falling snow; a volcano; a tree; a flower; a field of; a serene; a landscape
a city; a street; a bridge; a market; a village; a building; a house; a castle; a church; a harbor; a stadium
a train; a bus; a truck; a motorcycle; a bicycle; an airplane; a boat; a helicopter; a rocket; a tractor; a vehicle
a kitchen; a living room; a bathroom; an office; a classroom; a laboratory; a factory; a shop; a restaurant; a gym
a pizza; a cake; a salad; a bowl of; a plate of; a glass of; a pan; fresh vegetables; bread; fruit; a recipe for
a guitar; a piano; a drummer; a band; a concert; a wedding; a birthday party; a festival; a meeting; an interview
a smartphone; a laptop; a camera; a robot; a drone; a machine; a watch; a toy; a box; a book; a lamp; a pair of
a website; a spreadsheet; a presentation slide; a graph; a map; a diagram; a logo; a title card; a video game; a menu
a cartoon; an animated character; a 3D animation; a dragon; a superhero; a spaceship; a puppet; a fantasy world
a tutorial on; a demonstration of; a review of; a time-lapse of; an aerial view of; a series of; a sequence of
someone folding; someone cutting; someone drawing; someone repairing; someone cleaning; someone building; someone mixing
someone sewing; someone planting; someone typing; someone opening; someone applying; someone throwing; someone riding
"""
HELD_OUT_EVERY = 10
BLIND_SHARE, STEERED_SHARE = 0.6, 0.1
RENDERED_BLIND_SHARE = 0.8  # such frames have little to teach
TEMPERATURE = 0.7


class Request(NamedTuple):
    question: str
    opening: str  # the answer's first words, or none
    temperature: float  # 0 for greedy
    blind: bool = False


def requests(count: int, held_out: bool, seed: str, blind_share: float = BLIND_SHARE) -> list[Request]:
    """Held-out requests have subjects of their own, and are greedy: they are what acceptance is measured on."""
    chance = random.Random(seed)
    everything = [subject.strip() for line in SUBJECTS.strip().splitlines() for subject in line.split(";")]
    subjects = [subject for index, subject in enumerate(everything) if (index % HELD_OUT_EVERY == 0) == held_out]
    plain = [DESCRIBE[0], *chance.sample(DESCRIBE[1:] + OTHER, len(DESCRIBE + OTHER) - 1)]
    blind, steered = int(count * blind_share), int(count * STEERED_SHARE)
    made = []
    for index in range(count):
        if index >= count - blind - steered:
            opening = chance.choice(LEADS).format(chance.choice(subjects))
            temperature = 0 if held_out else chance.choice((0, 0, 0.5))
            made.append(Request(chance.choice(DESCRIBE[:6]), opening, temperature, index >= count - blind))
        elif held_out:
            made.append(Request(plain[index % len(plain)], "", 0))
        else:
            made.append(Request(chance.choice(DESCRIBE * 2 + OTHER), "", TEMPERATURE))
    return made
