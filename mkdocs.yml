site_name: pyro-vt
site_description: Bayesian transfer of value functions, on Pyro
strict: true
use_directory_urls: false
hooks: [docs/site/pages.py, docs/site/settings.py]
exclude_docs: /site/*.py

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Using it:
      - Your own environment and agents: agents.md
      - Sources: sources.md
      - A live plant: plant.md
      - Learning from a log: logs.md
      - Experiments and the command line: experiments.md
      - Inspecting an agent: inspection.md
      - Hierarchies: hierarchies.md
      - Built-in environments: environments.md
  - Methods:
      - Choosing a method: methods.md
      - "The default: fvt": fvt.md
      - Guides and priors: guides.md
      - The mathematics: mathematics.md
  - Results:
      - Transfer: results.md
      - The papers' figures: reproduction.md
      - Hierarchies: hierarchy-results.md
      - Speed: speed.md
  - Reference:
      - Settings: settings.md
      - API: api.md
      - File formats: formats.md
      - Architecture: architecture.md
      - Extending: extending.md
      - Contributing: contributing.md
      - Changelog: changelog.md

theme:
  name: readthedocs
  hljs_languages: [ini]

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

extra_css: [site/tables.css]
extra_javascript: [https://cdn.jsdelivr.net/npm/mathjax@3.2.2/es5/tex-mml-chtml.js]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
