<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>regpipe</groupId>
  <artifactId>nextflow-jars</artifactId>
  <version>1</version>
  <packaging>pom</packaging>

  <!-- The Groovy of these Nextflow versions cannot read Java 25's class files. -->
  <dependencyManagement>
    <dependencies>
      <dependency>
        <groupId>org.apache.groovy</groupId>
        <artifactId>groovy-bom</artifactId>
        <version>4.0.32</version>
        <type>pom</type>
        <scope>import</scope>
      </dependency>
    </dependencies>
  </dependencyManagement>

  <!-- One profile for each Nextflow version whose jars are complete enough to run. -->
  <profiles>
    <profile>
      <id>24.10.0</id>
      <dependencies>
        <dependency>
          <groupId>io.nextflow</groupId>
          <artifactId>nextflow</artifactId>
          <version>24.10.0</version>
        </dependency>
      </dependencies>
    </profile>
    <profile>
      <!-- It mixes two patch releases, so it serves only to test the strict parser. -->
      <id>25.04.4</id>
      <dependencies>
        <dependency>
          <groupId>io.nextflow</groupId>
          <artifactId>nextflow</artifactId>
          <version>25.04.4</version>
          <exclusions>
            <exclusion>
              <groupId>io.seqera</groupId>
              <artifactId>lib-trace</artifactId>
            </exclusion>
          </exclusions>
        </dependency>
        <dependency>
          <groupId>io.nextflow</groupId>
          <artifactId>nf-lang</artifactId>
          <version>25.04.0</version>
        </dependency>
      </dependencies>
    </profile>
  </profiles>
</project>
