import pytest

from support.projects import TOY, Project
from support.toys import write_toy

PHONE = {**TOY, "chip": "8-elite", "context_length": [128, 32], "weight_sharing": False}


@pytest.fixture(scope="session")
def phone(once):
    """A project, never to be changed, with assets/phone: two contexts, and Llama 3's RoPE."""

    def make(folder):
        write_toy(folder / "toy", "llama3")
        Project(folder).configure({"phone": PHONE | {"validation": {"twin": False}}})
        Project(folder).build("assets/phone")

    return Project(once("phone", make))
