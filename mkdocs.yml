site_name: truing
strict: true
theme:
  name: readthedocs
  highlightjs: false # It would come from another host, and the manual must open from disk.
use_directory_urls: false
extra_css: [manual.css]
hooks: [docs/generate.py]
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Guides: [installation.md, tour.md, guides/release-gate.md, guides/tool-calling-assistant.md, guides/removing-a-person.md, guides/releasing-a-table.md]
  - Running: [terms.md, commands.md, config.md, runs.md, steps.md, exporting.md, judges.md, files.md, scale.md, inspect.md]
  - Subjects:
      [models.md, diffusion-models.md, images.md, classifiers.md, endpoints.md, tables.md, environments.md, graphs.md]
  - Checks: []
  - Repairs: []
  - In depth: [sensitive-text.md, forgetting-classifiers.md, hierarchical-pruning.md, packed-models.md]
  - More: [reference.md, benchmarks.md, extending.md, architecture.md, contributing.md, changelog.md]
