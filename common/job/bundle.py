"""A job's source files as one blob, for a site whose owner approves each job."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from fedstride.common.job.source import Source, own_algorithm
from fedstride.common.storage import files

_FILE = r"(task|algorithm)(/[\w-][\w. -]*)+\.py"
_Name = Annotated[str, Field(pattern=rf"^({_FILE}|fedstride(\.\w+)+):\w+$")]


class Bundle(BaseModel):
    """Its names are relative to the folder that it is unpacked into, and cannot leave that."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    task: _Name
    algorithm: _Name | None = None
    files: dict[Annotated[str, Field(pattern=f"^{_FILE}$")], bytes] = Field(max_length=1000)

    @classmethod
    def of(cls, task: str, algorithm: str | None, folder: Path) -> Bundle:
        """Raises ValueError if it names an installed module, which each site must have itself."""
        names, contents = dict[str, str](), dict[str, bytes]()
        for part, name in (("task", task), ("algorithm", own_algorithm(algorithm))):
            if name:
                source = Source.of(name, folder)
                own = {f"{part}/{path}": content for path, content in source.files.items()}
                is_file = re.search(r"\.py:\w+$", name)
                names[part] = f"{next(iter(own))}:{source.class_name}" if is_file else name
                contents |= own
        return cls(**names, files=contents)

    def unpack(self, folder: Path) -> None:
        """Make `folder` hold these files and no others."""
        files.remove_folder(folder)
        files.make_folder(folder)
        for name, content in self.files.items():
            files.make_folder((folder / name).parent)
            files.write_file(folder / name, content, durable=False)
