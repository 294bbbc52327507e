"""Builds the manual into build/manual/site. A broken link or anchor fails the build."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

os.chdir(Path(__file__).resolve().parents[1])
work = Path("build/manual")
pages = [Path("README.md"), *Path("docs").glob("*.md")]
linked = [page.parent / to for page in pages for to in re.findall(r"\]\((?!\w+:)([\w./-]+)", page.read_text("utf-8"))]

# The pages and all that they link to keep the repository's layout, so that one link serves GitHub and the site.
shutil.rmtree(work, ignore_errors=True)
for file in map(os.path.normpath, pages + linked):
    (work / "source" / file).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(file, work / "source" / file)
shutil.copy("docs/zensical.toml", work)
sys.exit(subprocess.call([sys.executable, "-m", "zensical", "build", "--strict"], cwd=work))
