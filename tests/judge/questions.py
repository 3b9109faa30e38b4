from pydantic import BaseModel, Field

from cognition_protocols.evaluation import Question


class Mood(BaseModel):
    score: float = Field(ge=0, le=1)
    quote: str = ""


def build_question(text="A fine day."):
    return Question("Rate the mood.", {"text": text}, Mood)


def ask_judge(service, text="A fine day."):
    """Ask about `text` in a new judge session, and return the answer."""
    return service.session().for_protocol([]).ask(build_question(text))[0]
