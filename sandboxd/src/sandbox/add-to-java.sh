#!/bin/sh
# Adds a certificate to the store of each Java that an image has. usage: add-to-java.sh FILE ALIAS
for home in "${JAVA_HOME:-}" /opt/java/* /usr/java/* /usr/lib/jvm/* /usr/local/openjdk*; do
    [ -x "$home/bin/keytool" ] || continue
    # Several names may lead to one Java.
    cd -P "$home" || continue
    case ${seen:-} in *"<$PWD>"*) continue ;; esac
    seen="${seen:-}<$PWD>"
    for store in "$home/lib/security/cacerts" "$home/jre/lib/security/cacerts"; do
        if [ -e "$store" ]; then
            "$home/bin/keytool" -importcert -noprompt -keystore "$store" -storepass changeit -file "$1" -alias "$2"
        fi
    done
done
