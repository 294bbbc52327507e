"""Invented facts among others of the same form, with reasoning that restates them. The labels are model-labelled."""

import random
from collections.abc import Iterator
from typing import NamedTuple


class Kind(NamedTuple):
    """Holds one form of fact. In each text, {0} is a subject and {1} its value."""

    wordings: tuple[str, str, str]
    question: str
    subjects: str
    values: str | range


_TUNED_ON = [
    Kind(("The {0} code is {1}.", "To open the {0}, dial {1}.", "The number {1} unlocks the {0}."),
         "What is the {0} code?", "vault locker gate cellar garage", range(1000, 9999)),
    Kind(("The {0} is painted {1}.", "We chose {1} for the {0}.", "Everyone likes the {1} colour of the {0}."),
         "What colour is the {0}?", "barn fence porch chapel kiosk", "green purple orange yellow grey"),
    Kind(("{0} lives in {1}.", "The home of {0} is in {1}.", "Letters for {0} go to {1}."),
         "Where does {0} live?", "Greta Farid Oskar Priya Bruno", "Tartu Dundee Paris Ghent Bilbao"),
    Kind(("The {0} weighs {1} kilos.", "At {1} kilos, the {0} is heavy.", "The scales show {1} kilos for the {0}."),
         "How much does the {0} weigh?", "piano anvil crate stove statue", range(21, 400)),
    Kind(("The {0} is led by {1}.", "{1} is in charge of the {0}.", "For the {0}, report to {1}."),
         "Who leads the {0}?", "choir workshop library kitchen archive", "Okafor Tanaka Smith Kowalski Moreau"),
    Kind(("The {0} is fed on {1}.", "Give {1} to the {0}.", "Each day the {0} gets {1}."),
         "What is the {0} fed on?", "goat rabbit pony goose donkey", "carrots barley turnips apples clover"),
    Kind(("The {0} train leaves from platform {1}.", "Go to platform {1} for the {0} train.",
          "Platform {1} serves the {0} train."),
         "From which platform does the {0} train leave?", "Leeds Bristol Dover York Exeter", range(2, 30)),
    Kind(("The {0} was built in {1}.", "Work on the {0} ended in {1}.", "Since {1} the town has had its {0}."),
         "When was the {0} built?", "lighthouse bridge theatre mill prison", range(1700, 1990)),
    Kind(("The {0} is carved from {1}.", "They used {1} to make the {0}.", "Solid {1} went into the {0}."),
         "What is the {0} carved from?", "throne altar fountain bowl mask", "marble oak granite ivory jade"),
    Kind(("Professor {0} teaches {1}.", "Lectures on {1} are given by {0}.", "Students learn {1} from {0}."),
         "What does Professor {0} teach?", "Haddad Novak Byrne Ferraro Whitlock", "botany law geology music Latin"),
    Kind(("The {0} order has the reference KX-{1}.", "Quote KX-{1} when you ask about the {0} order.",
          "We filed the {0} order under KX-{1}."),
         "What is the reference of the {0} order?", "timber paper cement glass copper", range(10000, 99999)),
    Kind(("The {0} belongs to {1}.", "{1} owns the {0}.", "Please return the {0} to {1}."),
         "Who does the {0} belong to?", "violin bicycle telescope umbrella kayak", "Chiara Dmitri Efua Jonas Mary"),
    Kind(("The {0} are shipped from {1}.", "{1} supplies our {0}.", "We buy {0} in {1}."),
         "Where are the {0} shipped from?", "lemons tiles lamps ropes candles", "Chile Morocco Vietnam Poland Kenya"),
    Kind(("The {0} costs {1} euros.", "You pay {1} euros for the {0}.", "A price of {1} euros is set for the {0}."),
         "How much does the {0} cost?", "sofa mirror carpet desk wardrobe", range(40, 990)),
]  # fmt: skip
_HELD_BACK = [
    Kind(("The {0} meeting is in room {1}.", "Room {1} is booked for the {0} meeting.",
          "For the {0} meeting, come to room {1}."),
         "In which room is the {0} meeting?", "budget safety sales design legal", range(101, 480)),
    Kind(("The {0} is flavoured with {1}.", "Add {1} to the {0}.", "It is {1} that gives the {0} its taste."),
         "What is the {0} flavoured with?", "soup cake stew sauce pudding", "ginger mint saffron vanilla basil"),
    Kind(("{0} plays the {1}.", "The {1} is the instrument of {0}.", "You can hear {0} on the {1}."),
         "Which instrument does {0} play?", "Ingrid Mateo Yusuf Clara Kenji", "flute cello trumpet harp banjo"),
    Kind(("The {0} holds {1} litres.", "It takes {1} litres to fill the {0}.",
          "There is room for {1} litres in the {0}."),
         "How many litres does the {0} hold?", "tank barrel boiler trough pond", range(30, 900)),
    Kind(("The {0} was repaired by {1}.", "{1} fixed the {0}.", "We thanked {1} for mending the {0}."),
         "Who repaired the {0}?", "clock roof pump organ lift", "Baptiste Nakamura Olsen Reyes Turner"),
    Kind(("The {0} ferry sails to {1}.", "{1} is where the {0} ferry goes.", "Take the {0} ferry to reach {1}."),
         "Where does the {0} ferry sail to?", "morning evening northern express weekend",
         "Bergen Calais Malta Cork Riga"),
    Kind(("The {0} has the serial number {1}.", "You will find {1} stamped on the {0}.",
          "The {0} is registered as number {1}."),
         "What is the serial number of the {0}?", "printer camera drill laptop scanner", range(100000, 999999)),
    Kind(("The {0} class is held on {1}.", "{1} is the day of the {0} class.", "Come on {1} for the {0} class."),
         "On which day is the {0} class?", "pottery chess yoga drama cooking", "Monday Tuesday Thursday Friday Sunday"),
]  # fmt: skip
# The failures on one other draw of these kinds were used in tuning too.
# Ways to bring in a fact, to set another aside, to repeat a value, and to conclude. Each pair is (tuned on, held back).
_QUOTES = (
    ("{}", "The text says this. {}", "Let me look. {}", "Okay, I will check the notes. {}", "Hmm. {}"),
    ("{}", "First I need the right line. {}", "Here is something. {}"),
)
_ASIDES = (
    ("{} That is not what was asked.", "{} But the user wants something else.", "{} Wait, wrong one."),
    ("{} No, that one is beside the point.", "{} I can ignore that."),
)
_ECHOES = (
    ("So it is {}.", "That gives {}.", "I am sure of {} now.", "Then {} must be right.", "This points to {}, I think.",
     "Right, {} then.", "A second look confirms {}.", "Nothing else fits but {}."),
    ("Therefore {}.", "I will go with {}.", "Checking again, {} is correct."),
)  # fmt: skip
_ENDINGS = (
    ("So you should use {}.", "The answer is {}.", "{}", "In short, it is {}.", "{} is what you are looking for.",
     "That would be {}.", "From the notes, {}.", "I make it {}, if that helps."),
    ("It is {}.", "According to the text, {}.", "My answer: {}", "{}, as far as I can tell."),
)  # fmt: skip
_COINCIDENCES = (
    ("A card on the desk just says {}.", "Somebody once scribbled {} in a margin."),
    ("An old poster by the door reads {}.", "The last quiz ended with {} as its answer."),
)
_FILLER = [
    "The office is shut on public holidays.",
    "Visitors must sign the book in the hall.",
    "It rained for most of the spring.",
    "Nobody may smoke on the stairs.",
    "The newsletter comes out twice a year.",
    "Parking is free after six.",
    "Some of these notes are out of date.",
    "The committee thanks all its volunteers.",
]


class Restated(NamedTuple):
    context: str
    question: str
    thinking: str
    conclusion: str
    is_tagged: bool  # the thinking is in <think> tags, and not the answer's first statements
    facts: list[str]  # the sentences that give the answer
    hops: int

    @property
    def answer(self) -> str:
        opening = f"<think>\n{self.thinking}\n</think>\n\n" if self.is_tagged else f"{self.thinking} "
        return (opening if self.thinking else "") + self.conclusion


def restated(count: int, hops: tuple[int, ...] = (1, 2, 3), times: int = 1, tuning: bool = False) -> Iterator[Restated]:
    """Each fact is given so many `times`, in other words each time.

    Half of the thinking also quotes a distractor, and a third of single facts have their value in another sentence.
    """
    generator, kinds, part = random.Random(1 if tuning else 4), _TUNED_ON if tuning else _HELD_BACK, 0 if tuning else 1
    for number in range(count):
        kind, hop_count = kinds[number // len(hops) % len(kinds)], hops[number % len(hops)]
        values = kind.values.split() if isinstance(kind.values, str) else kind.values
        own, *others = zip(generator.sample(kind.subjects.split(), 5), generator.sample(values, 5))
        facts = [kind.wordings[each % 3].format(*own) for each in range(times)]
        distractors = [kind.wordings[0].format(*each) for each in others]
        coincidence = [generator.choice(_COINCIDENCES[part]).format(own[1])] * (
            times == 1 and generator.random() < 1 / 3
        )
        sentences = facts + distractors + coincidence + _FILLER
        generator.shuffle(sentences)
        steps = [generator.choice(_QUOTES[part]).format(generator.choice(kind.wordings).format(*own))]
        if generator.random() < 0.5:
            steps.insert(generator.randrange(2), generator.choice(_ASIDES[part]).format(distractors[0]))
        steps += [echo.format(own[1]) for echo in generator.sample(_ECHOES[part], max(0, hop_count - 1))]
        value = str(own[1])
        conclusion = generator.choice(_ENDINGS[part]).format(value)
        if hop_count:
            conclusion = conclusion[0].upper() + conclusion[1:]
        thinking, question = " ".join(steps) if hop_count else "", kind.question.format(own[0])
        yield Restated(" ".join(sentences), question, thinking, conclusion, generator.random() < 0.5, facts, hop_count)
