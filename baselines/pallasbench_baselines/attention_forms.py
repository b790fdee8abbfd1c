"""The tasks that a fused attention kernel computes whole, each with the name of its form."""

from pallasbench.tasks.attention import FLASH_ATTENTION
from pallasbench.tasks.attention_cases import FORMS

FORM_OF = {FLASH_ATTENTION.name: "forward"} | {
    task.name: form for form, tasks in FORMS.items() for task in tasks
}
