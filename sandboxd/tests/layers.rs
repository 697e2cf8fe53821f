//! Reads this crate's sources, and checks that no modules import each other, directly or through others.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

/// The path of a module or an item from the crate's root, such as `["daemon", "tenants"]`.
type ModulePath = Vec<String>;

#[test]
fn no_top_level_modules_import_each_other() {
    let imports = Imports::between_children_of(&source_dir(), &[]);
    assert!(imports.of("template").contains_key("sandbox"), "the sources were not understood");
    imports.assert_no_cycle();
}

#[test]
fn no_modules_of_the_daemon_import_each_other() {
    Imports::between_children_of(&source_dir(), &["daemon"]).assert_no_cycle();
}

#[test]
fn the_daemons_core_does_not_import_replication() {
    let imports = Imports::between_children_of(&source_dir(), &["daemon"]);
    assert!(imports.of("replication").contains_key("lifecycle"), "the sources were not understood");
    for core in ["lifecycle", "tenants", "catalog"] {
        if let Some(file) = imports.of(core).get("replication") {
            panic!("{core} imports replication, in {}", file.display());
        }
    }
}

#[test]
fn a_cycle_is_found_however_its_imports_are_written() {
    let root = "mod a; mod b; mod c; pub use b::{Inner as Exported};";
    for import in [
        "use crate::b::Thing;",
        "use crate::{c::{self, Other}, b};",
        "use super::b::*;",
        "use crate::Exported;",
        "fn f() { crate::b::g::<u8>(); }",
        "mod tests { use super::super::b; }",
        "fn f<'x>(_: &'x str) -> char { '\"' } use crate::b;",
    ] {
        let imports = imports_of(&[("lib.rs", root), ("a.rs", import), ("b/deep/mod.rs", "use crate::a;")]);
        assert_eq!(imports.find_cycle(), Some(vec!["a", "b", "a"]), "{import}");
    }
}

#[test]
fn a_cycle_through_a_third_module_is_found() {
    let imports = imports_of(&[
        ("lib.rs", "mod a; mod b; mod c;"),
        ("a.rs", "use crate::b;"),
        ("b.rs", "use crate::c;"),
        ("c/part.rs", "use super::super::a;"),
    ]);
    assert_eq!(imports.find_cycle(), Some(vec!["a", "b", "c", "a"]));
}

#[test]
fn a_cycle_between_the_children_of_an_inner_module_is_found() {
    let dir = write_files(&[
        ("lib.rs", "mod outer;"),
        ("outer/mod.rs", "mod a; mod b; pub(crate) use self::b::Thing;"),
        ("outer/a/mod.rs", "use crate::outer::Thing;"),
        ("outer/b.rs", "pub(in crate::outer) use crate::outer::a::Other;"),
    ]);
    assert_eq!(Imports::between_children_of(dir.path(), &[]).find_cycle(), None);
    assert_eq!(Imports::between_children_of(dir.path(), &["outer"]).find_cycle(), Some(vec!["a", "b", "a"]));
}

#[test]
fn comments_strings_and_paths_inside_a_module_are_not_imports() {
    for text in [
        "/// See [`crate::b`].",
        "/* crate::b */",
        r#"const S: &str = "\" crate::b";"#,
        r##"const S: &str = r#"" crate::b \"#;"##,
        "mod b {} mod tests { use super::b; }",
    ] {
        let imports = imports_of(&[("lib.rs", "mod a; mod b;"), ("a.rs", text), ("b.rs", "use crate::a;")]);
        assert_eq!(imports.find_cycle(), None, "{text}");
    }
}

fn source_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// The imports between the top-level modules of a crate that has these files.
fn imports_of(files: &[(&str, &str)]) -> Imports {
    Imports::between_children_of(write_files(files).path(), &[])
}

/// Each file is given by its path and its text.
fn write_files(files: &[(&str, &str)]) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    dir
}

/// Which children of one module import which.
struct Imports {
    /// For each child: the siblings that it imports, each with a file that does so.
    children: BTreeMap<String, BTreeMap<String, PathBuf>>,
}

impl Imports {
    /// An item that `parent` re-exports counts for the child that defines it. `parent`'s own items count for none.
    fn between_children_of(source_dir: &Path, parent: &[&str]) -> Self {
        let parent: ModulePath = parent.iter().map(ToString::to_string).collect();
        let mut files = read_sources(source_dir, &[]);
        files.retain(|file| file.module.starts_with(&parent));
        let child_of = |path: &[String]| path.strip_prefix(&parent[..])?.first().cloned();
        let names: BTreeSet<_> = files.iter().filter_map(|file| child_of(&file.module)).collect();

        // The child behind each name in `parent`.
        let mut owners: BTreeMap<_, _> = names.iter().map(|name| (name.clone(), name.clone())).collect();
        let parents_file = files.iter().find(|file| file.module == parent).expect("the module has a file");
        for reference in parents_file.references.iter().filter(|reference| reference.is_use) {
            if let Some(child) = child_of(&reference.path).filter(|child| names.contains(child)) {
                owners.entry(reference.name.clone()).or_insert(child);
            }
        }

        let mut children: BTreeMap<String, BTreeMap<String, PathBuf>> = BTreeMap::new();
        for file in &files {
            let Some(importer) = child_of(&file.module) else {
                continue;
            };
            let imported = children.entry(importer.clone()).or_default();
            for name in file.references.iter().filter_map(|reference| child_of(&reference.path)) {
                if let Some(owner) = owners.get(&name).filter(|owner| **owner != importer) {
                    imported.entry(owner.clone()).or_insert_with(|| file.path.clone());
                }
            }
        }
        Self { children }
    }

    fn of(&self, child: &str) -> &BTreeMap<String, PathBuf> {
        self.children.get(child).unwrap_or_else(|| panic!("there is no module {child}"))
    }

    fn assert_no_cycle(&self) {
        let Some(cycle) = self.find_cycle() else {
            return;
        };
        let mut message = String::from("these modules import each other:");
        for (importer, imported) in cycle.iter().zip(&cycle[1..]) {
            let file = self.of(importer)[*imported].display();
            message += &format!("\n  {importer} imports {imported}, in {file}");
        }
        panic!("{message}");
    }

    /// A chain of imports that ends with the module that it starts with.
    fn find_cycle(&self) -> Option<Vec<&str>> {
        let mut cleared = BTreeSet::new();
        self.children.keys().find_map(|child| self.find_cycle_from(child, &mut Vec::new(), &mut cleared))
    }

    /// `chain` is the imports that led to `module`. No cycle can be reached from the modules in `cleared`.
    fn find_cycle_from<'a>(
        &'a self,
        module: &'a str,
        chain: &mut Vec<&'a str>,
        cleared: &mut BTreeSet<&'a str>,
    ) -> Option<Vec<&'a str>> {
        if let Some(start) = chain.iter().position(|earlier| *earlier == module) {
            return Some([&chain[start..], &[module]].concat());
        }
        if cleared.contains(module) {
            return None;
        }
        chain.push(module);
        for imported in self.of(module).keys() {
            if let Some(cycle) = self.find_cycle_from(imported, chain, cleared) {
                return Some(cycle);
            }
        }
        chain.pop();
        cleared.insert(module);
        None
    }
}

struct SourceFile {
    path: PathBuf,
    module: ModulePath,
    references: Vec<Reference>,
}

/// A path that a file names, in a `use` or anywhere else in its code.
struct Reference {
    path: ModulePath,
    /// The name that a `use` gives the item: the path's last segment, or what follows `as`.
    name: String,
    is_use: bool,
}

/// Reads the files in and below `dir`, which is the directory of `module`.
fn read_sources(dir: &Path, module: &[String]) -> Vec<SourceFile> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let mut module = module.to_vec();
        let is_program = module.is_empty() && name == "main";
        if name != "mod" && name != "lib" {
            module.push(name);
        }
        if path.is_dir() {
            files.extend(read_sources(&path, &module));
        } else if path.extension().is_some_and(|extension| extension == "rs") && !is_program {
            let references = find_references(&fs::read_to_string(&path).unwrap(), &module);
            files.push(SourceFile { path, module, references });
        }
    }
    files
}

/// Finds each `use`, and each other path that starts with `crate` or `super`.
fn find_references(source: &str, file_module: &[String]) -> Vec<Reference> {
    let tokens = tokenize(source);
    let mut rest = &tokens[..];
    let mut references = Vec::new();
    let mut module = file_module.to_vec();
    // For each open brace, whether it starts an inline module.
    let mut open_braces = Vec::new();
    loop {
        rest = match rest {
            [] => return references,
            ["use", after @ ..] => read_tree(after, module.clone(), true, &mut references),
            ["crate" | "super", "::", ..] => read_tree(rest, module.clone(), false, &mut references),
            ["pub", "(", "in", after @ ..] => read_tree(after, module.clone(), false, &mut Vec::new()),
            ["mod", name, "{", after @ ..] => {
                module.push(name.to_string());
                open_braces.push(true);
                after
            }
            ["{", after @ ..] => {
                open_braces.push(false);
                after
            }
            ["}", after @ ..] => {
                if open_braces.pop().expect("the braces are balanced") {
                    module.pop();
                }
                after
            }
            [_, after @ ..] => after,
        };
    }
}

/// Reads a path, or a tree of paths such as `a::{b, c::d}`, that continues `path`. Returns the tokens after it.
fn read_tree<'a>(
    mut tokens: &'a [&'a str],
    mut path: ModulePath,
    is_use: bool,
    references: &mut Vec<Reference>,
) -> &'a [&'a str] {
    loop {
        match tokens[0] {
            "{" => {
                tokens = &tokens[1..];
                while tokens[0] != "}" {
                    tokens = read_tree(tokens, path.clone(), is_use, references);
                    tokens = tokens.strip_prefix(&[","]).unwrap_or(tokens);
                }
                return &tokens[1..];
            }
            "crate" => path.clear(),
            "super" => path.truncate(path.len() - 1),
            "self" => {}
            segment => path.push(segment.into()),
        }
        tokens = &tokens[1..];
        let Some(after) = tokens.strip_prefix(&["::"]) else {
            break;
        };
        tokens = after;
    }
    let mut name = path.last().cloned().unwrap_or_default();
    if is_use && let ["as", alias, after @ ..] = tokens {
        name = alias.to_string();
        tokens = after;
    }
    references.push(Reference { path, name, is_use });
    tokens
}

/// Splits Rust code into words, `::` and single punctuation marks. Comments and quoted literals are left out.
fn tokenize(source: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    let mut rest = source.trim_start();
    while let Some(first) = rest.chars().next() {
        if let Some(after) = skip_comment_or_literal(rest) {
            rest = after.trim_start();
            continue;
        }
        let is_in_word = |character: char| character.is_alphanumeric() || character == '_';
        let length = if is_in_word(first) {
            rest.find(|character| !is_in_word(character)).unwrap_or(rest.len())
        } else if rest.starts_with("::") {
            2
        } else {
            first.len_utf8()
        };
        tokens.push(&rest[..length]);
        rest = rest[length..].trim_start();
    }
    tokens
}

/// If `code` starts with a comment, a string or a character literal, returns what follows.
fn skip_comment_or_literal(code: &str) -> Option<&str> {
    if code.starts_with("//") {
        return Some(skip_past(code, "\n"));
    }
    if code.starts_with("/*") {
        return Some(skip_past(code, "*/"));
    }
    if let Some(after_prefix) = ["r", "br", "cr"].iter().find_map(|prefix| code.strip_prefix(prefix)) {
        let after_hashes = after_prefix.trim_start_matches('#');
        let hashes = "#".repeat(after_prefix.len() - after_hashes.len());
        let inside = after_hashes.strip_prefix('"')?;
        return Some(skip_past(inside, &format!("\"{hashes}")));
    }
    let mut characters = code.chars();
    let quote = characters.next().filter(|first| matches!(first, '"' | '\''))?;
    let is_lifetime = quote == '\'' && !code.starts_with("'\\") && code.chars().nth(2) != Some('\'');
    if is_lifetime {
        return None;
    }
    while let Some(character) = characters.next() {
        if character == quote {
            break;
        }
        if character == '\\' {
            characters.next();
        }
    }
    Some(characters.as_str())
}

fn skip_past<'a>(code: &'a str, end: &str) -> &'a str {
    code.split_once(end).map_or("", |(_, after)| after)
}
